//! Controls headless Chromium through its DevTools pipe, which transfers NUL-terminated JSON messages.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

/// Long enough that only a hung browser exceeds it.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(180);
const CHROMIUM_FLAGS: [&str; 8] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
];

/// A page in a browser process, which is killed on drop.
pub struct Page {
    browser_process: Child,
    message_receiver: Receiver<Value>,
    events: Vec<Value>,
    call_count: u64,
    session_id: Option<Value>,
    _profile_directory: TempDir,
}

impl Page {
    /// Loads `file_path` in `$CHROMIUM`, or else in the `chromium` on PATH.
    pub fn open(file_path: &Path) -> Self {
        let profile_directory = tempdir().unwrap();
        let mut browser_process = Command::new("sh")
            // Chromium reads descriptor 3 and writes 4.
            .args(["-c", r#"exec "${CHROMIUM:-chromium}" "$@" 3<&0 4>&1 </dev/null >/dev/null"#, "sh"])
            .args(CHROMIUM_FLAGS)
            .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile_directory.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (stdout_reader, (sender, message_receiver)) =
            (BufReader::new(browser_process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            stdout_reader
                .split(0)
                .map_while(Result::ok)
                .try_for_each(|message| sender.send(serde_json::from_slice(&message).unwrap()))
        });
        let mut page = Self {
            browser_process,
            message_receiver,
            events: Vec::new(),
            call_count: 0,
            session_id: None,
            _profile_directory: profile_directory,
        };
        let target = page.call_method("Target.createTarget", json!({ "url": "about:blank" }));
        let attach_response = page
            .call_method("Target.attachToTarget", json!({ "targetId": target["targetId"], "flatten": true }));
        page.session_id = Some(attach_response["sessionId"].clone());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            page.call_method(&format!("{domain}.enable"), json!({}));
        }
        page.call_method("Page.navigate", json!({ "url": format!("file://{}", file_path.display()) }));
        page.evaluate("new Promise(resolve => document.readyState == 'complete' ? resolve() : addEventListener('load', resolve))");
        page
    }

    /// Evaluates a JavaScript `expression`, awaiting a promise. Panics if it throws.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let response = self.call_method(
            "Runtime.evaluate",
            json!({ "expression": expression, "returnByValue": true, "awaitPromise": true }),
        );
        assert!(response.get("exceptionDetails").is_none(), "{expression}: {response}");
        response["result"]["value"].clone()
    }

    /// Sends key-down and key-up events to the focused element.
    pub fn press_key(&mut self, key: &str, key_code: u32) {
        for event_type in ["keyDown", "keyUp"] {
            self.call_method(
                "Input.dispatchKeyEvent",
                json!({ "type": event_type, "key": key, "windowsVirtualKeyCode": key_code }),
            );
        }
    }

    /// Returns every console message and uncaught exception.
    pub fn list_console_events(&self) -> Vec<&Value> {
        self.filter_events(&["Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded"])
            .collect()
    }

    /// Returns the URL of every request, including the page's own and excluding `data:` URLs.
    pub fn list_request_urls(&self) -> Vec<&str> {
        let requests = self.filter_events(&["Network.requestWillBeSent"]);
        requests
            .map(|event| event["request"]["url"].as_str().unwrap())
            .filter(|url| !url.starts_with("data:"))
            .collect()
    }

    fn filter_events(&self, methods: &'static [&str]) -> impl Iterator<Item = &Value> {
        self.events
            .iter()
            .filter(|event| methods.iter().any(|method| event["method"] == *method))
            .map(|event| &event["params"])
    }

    fn call_method(&mut self, method: &str, params: Value) -> Value {
        self.call_count += 1;
        let mut message = json!({ "id": self.call_count, "method": method, "params": params });
        if let Some(session_id) = &self.session_id {
            message["sessionId"] = session_id.clone();
        }
        // If the browser has exited, the receive below fails.
        _ = write!(self.browser_process.stdin.as_ref().unwrap(), "{message}\0");
        loop {
            let message = self.message_receiver.recv_timeout(RESPONSE_TIMEOUT);
            let message =
                message.expect("no response from Chromium; install `chromium`, or set CHROMIUM to its path");
            if message["id"] == self.call_count {
                assert!(message.get("error").is_none(), "{method}: {message}");
                return message["result"].clone();
            }
            self.events.push(message);
        }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        _ = self.browser_process.kill();
        _ = self.browser_process.wait();
    }
}
