//! Supervises a private `nats-server` and forwards the task results published on it to the driver.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use async_nats::jetstream::{self, consumer, stream};
use futures::StreamExt;
use mcctl_proto::nats::{self, RESULTS_SUBJECT, ResultAssembler, STREAM_NAME};
use mcctl_store::{Store, write_atomically};
use rustix::process::Signal;
use serde_json::json;
use tokio::process::{Child, Command};

use crate::binaries;
use crate::credentials::Credentials;
use crate::driver::Driver;
use crate::event::Event;
use crate::listener::LOOPBACK;

const NATS_LOG_NAME: &str = "nats";
/// The stream is in memory, because workers retain results until they are committed. A full stream only
/// blocks them.
const MAX_STREAM_BYTES: i64 = 64 << 20;
/// Backoff between restarts, which limits the log output of a server that fails to start.
const MIN_RESTART_BACKOFF: Duration = Duration::from_millis(200);
const MAX_RESTART_BACKOFF: Duration = Duration::from_secs(10);
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// The configuration needed to start and restart the NATS server.
#[derive(Clone)]
pub struct ResultCollector {
    pub store: Store,
    /// Contains the server's configuration and private key. The next coordinator removes it.
    pub directory: PathBuf,
    pub credentials: Credentials,
    /// The bind address. Port 0 selects a free port.
    pub address: SocketAddr,
}

/// A running NATS server with its result stream. Dropping it kills the process.
pub struct NatsServer {
    process: Child,
    port: u16,
    messages: consumer::pull::Stream,
}

impl ResultCollector {
    /// Forwards results from `initial_server`, and restarts the server whenever it exits. Never returns.
    pub async fn run(self, initial_server: Result<NatsServer>, driver: Driver) {
        let (mut server, mut backoff) = (initial_server, MIN_RESTART_BACKOFF);
        loop {
            backoff = if server.is_ok() { MIN_RESTART_BACKOFF } else { MAX_RESTART_BACKOFF.min(2 * backoff) };
            let error = match server {
                Ok(server) => server.forward_results(&driver).await,
                Err(error) => error,
            };
            tracing::warn!("restarting NATS: {error:#}");
            driver.send_event(Event::NatsPortChanged(0));
            tokio::time::sleep(backoff).await;
            server = self.start_server().await;
        }
    }

    /// Starts a server. Must be polled on the main thread: the server is killed when the spawning thread
    /// exits.
    pub async fn start_server(&self) -> Result<NatsServer> {
        let result =
            tokio::time::timeout(START_TIMEOUT, self.spawn_server()).await.map_err(Into::into).flatten();
        result.with_context(|| format!("NATS failed to start:\n{}", self.store.read_log_tail(NATS_LOG_NAME)))
    }

    async fn spawn_server(&self) -> Result<NatsServer> {
        let log_file = self.store.open_log(NATS_LOG_NAME)?;
        let mut command = Command::new(binaries::find_nats_binary()?);
        command.arg("--config").arg(self.write_config()?).current_dir(&self.directory).kill_on_drop(true);
        // By default Go starts one thread per core, which is excessive on a login node.
        command.env("GOMAXPROCS", "2").stdin(Stdio::null()).stdout(log_file.try_clone()?).stderr(log_file);
        #[expect(unsafe_code)]
        // SAFETY: prctl is one system call, which is safe between fork and exec.
        unsafe {
            command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?));
        }
        let mut process = command.spawn()?;
        let port = loop {
            if let Some(port) = process.id().and_then(|pid| read_published_port(&self.directory, pid)) {
                break port;
            }
            if let Some(exit_status) = process.try_wait()? {
                bail!("nats-server exited with {exit_status}");
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        };
        let context =
            nats::connect(&self.credentials.create_ticket(Vec::new(), 0), &LOOPBACK.to_string(), port)
                .await?;
        Ok(NatsServer { process, port, messages: subscribe_to_results(&context).await? })
    }

    /// Writes the configuration file and returns its path. Paths are relative to `directory`, so none needs
    /// quoting.
    fn write_config(&self) -> Result<PathBuf> {
        let Credentials { certificate, private_key: key, secret } = &self.credentials;
        let config = json!({
            "host": self.address.ip().to_string(),
            "port": if self.address.port() == 0 { -1 } else { i32::from(self.address.port()) },
            "ports_file_dir": ".",
            "authorization": { "token": secret, "timeout": 30 },
            "tls": { "cert_file": "certificate.pem", "key_file": "key.pem", "timeout": 30 },
            "jetstream": { "store_dir": ".", "max_memory_store": 2 * MAX_STREAM_BYTES, "max_file_store": 0 },
        });
        let config_json = serde_json::to_string_pretty(&config)?;
        for (file_name, contents) in
            [("certificate.pem", certificate), ("key.pem", key), ("nats.conf", &config_json)]
        {
            let path = self.directory.join(file_name);
            if std::fs::read_to_string(&path).ok().as_ref() != Some(contents) {
                write_atomically(&path, contents.as_bytes())?;
            }
        }
        Ok("nats.conf".into())
    }
}

impl NatsServer {
    /// Returns the port that the server has bound.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Forwards results to the driver until the server or its stream fails, and returns that error.
    async fn forward_results(mut self, driver: &Driver) -> anyhow::Error {
        let (port, mut assembler) = (self.port, ResultAssembler::default());
        driver.send_event(Event::NatsPortChanged(port));
        loop {
            let message = tokio::select! {
                result = self.process.wait() => {
                    return result.map_or_else(Into::into, |status| anyhow!("nats-server exited with {status}"));
                }
                message = self.messages.next() => message,
            };
            let message = match message {
                Some(Ok(message)) => message,
                Some(Err(error)) => return error.into(),
                None => return anyhow!("the NATS result stream closed"),
            };
            match assembler.add_chunk(message.payload.clone()) {
                Ok(results) => driver.send_event(Event::ResultsReceived(results)),
                Err(error) => {
                    tracing::warn!(
                        "discarding an invalid result message, which its worker will resend: {error:#}"
                    )
                }
            }
            _ = message.ack().await;
        }
    }
}

/// Reads the port that the server `pid` has bound, or `None` if its ports file does not exist yet.
fn read_published_port(directory: &Path, pid: u32) -> Option<u16> {
    let contents = std::fs::read(directory.join(format!("{}_{pid}.ports", binaries::NATS_BINARY))).ok()?;
    let ports: serde_json::Value = serde_json::from_slice(&contents).ok()?;
    ports["nats"][0].as_str()?.rsplit(':').next()?.parse().ok()
}

async fn subscribe_to_results(context: &jetstream::Context) -> Result<consumer::pull::Stream> {
    let stream = context.create_stream(stream::Config {
        name: STREAM_NAME.into(),
        subjects: vec![RESULTS_SUBJECT.into()],
        storage: stream::StorageType::Memory,
        retention: stream::RetentionPolicy::WorkQueue,
        discard: stream::DiscardPolicy::New,
        max_bytes: MAX_STREAM_BYTES,
        ..Default::default()
    });
    let consumer_config =
        consumer::pull::Config { durable_name: Some("collector".into()), ..Default::default() };
    Ok(stream.await?.create_consumer(consumer_config).await?.messages().await?)
}
