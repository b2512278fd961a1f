//! Connects to a home's coordinator, starting one if none is running.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mcctl_proto::{Client, Ticket};
use mcctl_store::{Generation, Owner, Store};

use crate::binaries;
use crate::mode::LOG_NAME;

const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Connects to the home's coordinator, or returns `None` if none responds.
pub async fn try_connect(store: &Store) -> Option<Client> {
    // After a coordinator has exited, another process may have bound its port.
    Generation::find_latest(store).ok()??.get_owner().filter(|owner| !owner.has_exited())?;
    Client::connect(&Ticket::read(&store.get_ticket_path()).ok()?).await.ok()
}

/// Connects to the home's coordinator, starting one in the background if none is running.
pub async fn connect_or_start(store: &Store) -> Result<Client> {
    let (deadline, mut spawned_child) = (Instant::now() + STARTUP_TIMEOUT, None::<Child>);
    let mut last_heartbeat_age = Duration::ZERO;
    loop {
        if let Some(client) = try_connect(store).await {
            return Ok(client);
        }
        if let Some(child) = &mut spawned_child
            && let Some(exit_status) = child.try_wait()?
        {
            ensure!(
                exit_status.success(),
                "the coordinator failed to start ({exit_status}):\n{}",
                store.read_log_tail(LOG_NAME)
            );
            spawned_child = None;
        }
        match Generation::find_latest(store)? {
            _ if spawned_child.is_some() => {}
            Some(latest_generation) if latest_generation.is_alive() => {
                let (heartbeat_age, remote_owner) = (
                    latest_generation.get_heartbeat_age()?,
                    latest_generation.get_owner().filter(|owner| !owner.is_on_local_host()),
                );
                // The remote coordinator's heartbeat is advancing, so it is alive but unreachable, and
                // waiting would not help.
                if let Some(Owner { host, .. }) = remote_owner.filter(|_| heartbeat_age < last_heartbeat_age)
                {
                    bail!(
                        "the coordinator runs on {host}, which is unreachable from this host; run mcctl on {host}"
                    );
                }
                last_heartbeat_age = heartbeat_age;
            }
            previous_generation => spawned_child = Some(spawn_coordinator(store, previous_generation)?),
        }
        ensure!(
            Instant::now() < deadline,
            "the coordinator did not respond within {} s:\n{}",
            STARTUP_TIMEOUT.as_secs(),
            store.read_log_tail(LOG_NAME)
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn spawn_coordinator(store: &Store, previous_generation: Option<Generation>) -> Result<Child> {
    store.create_directories()?;
    let log_file = store.open_log(LOG_NAME)?;
    let mut command = Command::new(binaries::stage_binaries(store)?.join(binaries::CLI_BINARY));
    command.arg("coordinator").args(
        previous_generation.map(|previous_generation| format!("--after={}", previous_generation.number)),
    );
    command
        .env("MCCTL_HOME", store.root())
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(log_file.try_clone()?)
        .stderr(log_file);
    #[expect(unsafe_code)]
    // SAFETY: setsid is one system call, which is safe between fork and exec. It keeps the
    // coordinator alive when the user logs out.
    unsafe {
        command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?));
    }
    command.spawn().with_context(|| {
        format!(
            "cannot run mcctl from {}; check that its file system is not mounted noexec",
            store.get_binaries_directory().display()
        )
    })
}
