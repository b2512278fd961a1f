//! The coordinator's main function: claims a generation, starts the servers and launchers, and cleans up on
//! exit.

use anyhow::{Result, ensure};
use mcctl_spec::settings::Cluster;
use mcctl_store::{Generation, Store};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::collector::ResultCollector;
use crate::credentials::Credentials;
use crate::driver::Driver;
use crate::event::{Event, StopReason};
use crate::launch::{LaunchContext, PoolManager};
use crate::listener::{BindScope, start_grpc_server};
use crate::mode::Mode;
use crate::startup::try_connect;
use crate::state::Coordinator;
use crate::{binaries, rpc};

const NATS_PORT_VARIABLE: &str = "MCCTL_NATS_LISTEN_PORT";

/// Runs a coordinator for `store` until it is idle, shut down or replaced. Returns immediately if another
/// process claims the next generation first. Must be polled on the main thread.
pub async fn run_coordinator(store: &Store, mode: Mode) -> Result<()> {
    let mut terminate_signal = signal(SignalKind::terminate())?;
    store.create_directories()?;
    let latest_generation = Generation::find_latest(store)?;
    let may_have_workers = latest_generation.as_ref().is_some_and(|generation| !generation.is_released());
    let previous_generation = match mode {
        Mode::OnDemand { previous_generation } => previous_generation,
        Mode::SlurmJob | Mode::Resident => {
            latest_generation.map(|latest_generation| latest_generation.number)
        }
    };
    ensure!(
        mode != Mode::Resident || try_connect(store).await.is_none(),
        "another coordinator serves {}; run `mcctl shutdown` first",
        store.root().display()
    );
    let Some(generation) = Generation::claim(store, previous_generation)? else { return Ok(()) };
    tracing::info!(
        generation = generation.number,
        version = mcctl_spec::VERSION,
        ?mode,
        "coordinator starting"
    );
    // Raise the open file limit: each worker has one connection to this process and one to NATS, which
    // inherits the limit.
    let file_limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: file_limit.maximum, ..file_limit });

    let (cluster_sender, mut cluster_receiver) = mpsc::unbounded_channel();
    let mut coordinator = Coordinator::open(store, mode, generation.clone(), cluster_sender)?;
    let needs_network = |cluster: &Cluster| !mode.delegates_to_slurm_job(cluster) && cluster.is_remote();
    let resumes_remote_work = coordinator.active_clusters().any(needs_network);
    let mut scope = if resumes_remote_work { BindScope::Network } else { BindScope::from_environment() };

    let credentials = Credentials::load_or_create(store)?;
    let collector = ResultCollector {
        store: store.clone(),
        directory: generation.get_directory(),
        credentials: credentials.clone(),
        address: scope.get_bind_address(NATS_PORT_VARIABLE)?,
    };
    let nats_server = collector.start_server().await?;
    coordinator.handle_event(Event::NatsPortChanged(nats_server.port()));
    let (driver, mut driver_task) = Driver::start(coordinator);
    let mut collector_task = Box::pin(collector.clone().run(Ok(nats_server), driver.clone()));

    let service = rpc::CoordinatorService {
        store: store.clone(),
        driver: driver.clone(),
        generation: generation.clone(),
    };
    let ticket = start_grpc_server(scope, &credentials, service.clone())?;
    store.fill_reserve();
    let mut pool_manager = PoolManager::new(
        LaunchContext { store: store.clone(), mode, generation: generation.number, may_have_workers, ticket },
        &driver,
    );
    let stop_reason = loop {
        tokio::select! {
            stop_reason = &mut driver_task => break stop_reason??,
            () = &mut collector_task => {}
            _ = terminate_signal.recv() => driver.send_event(Event::StopRequested(StopReason::Handover)),
            Some(cluster) = cluster_receiver.recv() => {
                if scope == BindScope::Loopback && needs_network(&cluster) {
                    scope = BindScope::Network;
                    let address = scope.get_bind_address(NATS_PORT_VARIABLE)?;
                    let collector = ResultCollector { address, ..collector.clone() };
                    let nats_server = collector.start_server().await;
                    collector_task = Box::pin(collector.run(nats_server, driver.clone()));
                    pool_manager.set_ticket(start_grpc_server(scope, &credentials, service.clone())?);
                }
                pool_manager.add_pool(cluster);
            }
        }
    };
    tracing::info!(reason = ?stop_reason, "coordinator stopping");
    drop(collector_task);
    if stop_reason == StopReason::Handover {
        return Ok(());
    }
    pool_manager.shutdown().await;
    if generation.is_current() {
        _ = std::fs::remove_file(store.get_ticket_path());
        if stop_reason == StopReason::Idle {
            _ = binaries::remove_older_binaries(store);
        }
        generation.release()?;
    }
    Ok(())
}
