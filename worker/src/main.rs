//! The `mcctl-worker` command line.

use std::io::{BufWriter, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use clap::Parser;
use mcctl_backend_api::Backend;
use mcctl_engine::TaskInputs;
use mcctl_spec::memory::{get_allocated_bytes, get_memory_limit_bytes, get_memory_limit_bytes_per_process};
use mcctl_spec::settings::Compute;
use mcctl_spec::{Digest, Task, codec};
use mcctl_task_memory::TaskMemory;
use mcctl_worker::{
    Connector, EngineRunner, GpuOptions, MemoryBudget, Worker, create_backends, get_execution_target,
    run_workers, torch_worker,
};
use serde_bytes::ByteBuf;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// Sampling threads have lower priority than training, which is on the critical path of every sweep.
const SAMPLING_NICENESS: i32 = 5;

/// Trains networks and samples trials for mcctl, which normally starts it.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run tasks for a coordinator: those of SWEEP, and of any other sweep with the same [cluster] table
    Serve(ServeOptions),
    /// Print the hardware that the given `[cluster]` settings (JSON) select on this machine
    #[command(hide = true)]
    Probe { compute: String },
    /// Print whether libtorch is available on this machine
    #[command(hide = true)]
    Libtorch,
    /// Resample the tasks on stdin, and write their raw trials to stdout
    #[command(hide = true)]
    Trials { compute: String },
}

#[derive(clap::Args)]
struct ServeOptions {
    /// The id or name of a sweep
    sweep: String,
    /// A copy of coordinator.json from MCCTL_HOME. It contains the secret, so restrict its permissions
    #[arg(long, value_name = "FILE")]
    ticket: PathBuf,
    /// The allocation name to show in `mcctl workers` [default: the process id]
    #[arg(long, value_name = "NAME")]
    allocation: Option<String>,
    /// The number of cores to use [default: all that are available to this process]
    #[arg(long, env = "SLURM_CPUS_PER_TASK", value_parser = clap::value_parser!(u16).range(1..))]
    cores: Option<u16>,
    /// Sample with up to twice `--cores` threads, to use cores that another local worker leaves idle
    #[arg(long, hide = true)]
    borrow_cores: bool,
    /// The number of worker processes that share this machine's memory
    #[arg(long, hide = true, default_value_t = 1)]
    local_workers: usize,
    /// Use only the visible GPU with this index, from 0 [default: one worker per GPU]
    #[arg(long = "card", value_name = "INDEX")]
    gpu_index: Option<usize>,
    /// The cluster's name for this machine [default: the host name]
    #[arg(long, env = "SLURMD_NODENAME")]
    host: Option<String>,
    /// The retry timeout in seconds when the coordinator is unreachable
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    connect_timeout: u64,
}

fn main() {
    #[expect(unsafe_code)]
    // SAFETY: mallopt accepts any arguments.
    unsafe {
        // Otherwise each feature map is a new mmap, whose page faults cost more than its ReLU.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 256 << 20);
    }
    // libtorch's matrix products resolve to OpenBLAS too.
    mcctl_decoding::disable_blas_threading();
    let command = Command::parse();
    let filter = EnvFilter::try_from_env("MCCTL_LOG").unwrap_or_else(|_| "info,async_nats=off".into());
    let subscriber_builder = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    subscriber_builder.with_ansi(false).with_target(false).log_internal_errors(false).init();
    let result = match command {
        Command::Serve(options) => run_serve_command(options),
        Command::Probe { compute } => print_hardware(&compute),
        Command::Libtorch => print_libtorch_status(),
        Command::Trials { compute } => write_raw_trials(&compute),
    };
    if let Err(error) = &result {
        _ = writeln!(std::io::stderr(), "error: {error:#}");
    }
    #[expect(unsafe_code)]
    // SAFETY: _exit accepts any status. `exit` would run libtorch's destructors while canceled tasks are
    // still using it.
    unsafe {
        libc::_exit(result.is_err().into());
    }
}

fn run_serve_command(options: ServeOptions) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(async {
        // Installed first, because Slurm's time-limit signal would terminate a worker that is still starting.
        let mut time_limit_signal = signal(SignalKind::user_defined1())?;
        let connector =
            Connector { ticket_path: options.ticket, timeout: Duration::from_secs(options.connect_timeout) };
        let (connection, cluster) = loop {
            let connection = connector.connect().await?;
            match connection.client.join_pool(&options.sweep).await {
                Ok(cluster) => break (connection, cluster),
                Err(error) if mcctl_proto::is_rejection(&error) => return Err(error),
                Err(_) => continue,
            }
        };
        let granted_core_count = std::thread::available_parallelism()?.get();
        let core_count = options.cores.map_or(granted_core_count, usize::from).min(granted_core_count);
        let backends = create_backends(
            cluster.compute,
            core_count,
            GpuOptions { gpu_index: options.gpu_index, use_fast_paths: true },
        )?;
        // With a GPU, half of the threads block on sampling while the others compute statistics.
        let thread_count = match backends[0].get_gpu_state() {
            Some(_) => 2 * core_count,
            None if options.borrow_cores => granted_core_count.min(2 * core_count),
            None => core_count,
        };
        start_sampling_threads(thread_count)?;
        let memory_budget = Arc::new(create_memory_budget(&*backends[0], options.local_workers));

        let mut terminate_signal = signal(SignalKind::terminate())?;
        let drain_signal = async {
            tokio::select! { _ = terminate_signal.recv() => {}, _ = time_limit_signal.recv() => {} }
            tracing::info!("received a shutdown signal; finishing the leased tasks");
        };
        let allocation_name = options.allocation.unwrap_or_else(|| format!("process-{}", std::process::id()));
        let host =
            options.host.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        let cores_per_worker = core_count.div_ceil(backends.len());
        let workers = backends.into_iter().map(|backend| {
            let (hardware, gpu, runner) = (
                backend.get_hardware(),
                backend.get_gpu_state(),
                EngineRunner::new(backend, cores_per_worker, memory_budget.clone()),
            );
            tracing::info!(
                ?hardware,
                ?gpu,
                slots = runner.get_slot_count(),
                threads = thread_count,
                "worker starting"
            );
            let (host, connector, allocation_name) =
                (host.clone(), connector.clone(), allocation_name.clone());
            Worker {
                host,
                connector,
                pool_id: cluster.compute_pool_id(),
                allocation_name,
                slot_count: runner.get_slot_count(),
                runner: Arc::new(runner),
            }
        });
        run_workers(&Vec::from_iter(workers), connection, drain_signal).await
    });
    runtime.shutdown_background();
    result
}

fn start_sampling_threads(thread_count: usize) -> Result<()> {
    let pool_builder = rayon::ThreadPoolBuilder::new().num_threads(thread_count);
    Ok(pool_builder.start_handler(|_| _ = rustix::process::nice(SAMPLING_NICENESS)).build_global()?)
}

fn create_memory_budget(backend: &dyn Backend, process_count: usize) -> MemoryBudget {
    // Each thread has started, and so has reserved its address space, when this returns.
    let thread_count = rayon::broadcast(|_| ()).len();
    let target = get_execution_target(backend);
    // libtorch and CUDA may have allocated more than the estimate for an idle worker.
    let excess_bytes = get_allocated_bytes().saturating_sub(target.get_runtime_bytes());
    let (granted_bytes, share_bytes) = (
        get_memory_limit_bytes(),
        get_memory_limit_bytes_per_process(process_count).saturating_sub(excess_bytes),
    );
    tracing::info!(granted_mib = granted_bytes >> 20, share_mib = share_bytes >> 20, "memory");
    let budget = MemoryBudget::new(target, thread_count, granted_bytes, share_bytes);
    mcctl_backend_native::limit_scratch_bytes(2 * budget.get_cache_bytes() / thread_count);
    budget
}

fn print_hardware(compute_json: &str) -> Result<()> {
    let compute: Compute = serde_json::from_str(compute_json)?;
    Ok(writeln!(
        std::io::stdout(),
        "{}",
        serde_json::to_string(
            &create_backends(compute, 1, GpuOptions { gpu_index: None, use_fast_paths: false })?[0]
                .get_hardware()
        )?
    )?)
}

fn print_libtorch_status() -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&torch_worker::get_libtorch_status())?)?)
}

/// Writes little-endian `f32`: per stimulus, per layer, `[trial, neuron]`.
fn write_raw_trials(compute_json: &str) -> Result<()> {
    // Before stdin is read, because a failed self-test may restart this process.
    let backends = create_backends(
        serde_json::from_str(compute_json)?,
        1,
        GpuOptions { gpu_index: Some(0), use_fast_paths: true },
    )?;
    let mut request = Vec::new();
    std::io::stdin().read_to_end(&mut request)?;
    let (tasks, blobs): (Vec<Task>, Vec<ByteBuf>) = codec::decode(&request)?;
    let inputs = TaskInputs(
        blobs.into_iter().map(|blob| (Digest::hash_bytes(&blob), Bytes::from(blob.into_vec()))).collect(),
    );
    let mut stdout = BufWriter::new(std::io::stdout());
    let budget = create_memory_budget(&*backends[0], 1);
    for task in &tasks {
        budget.select_limits(&TaskMemory::for_raw_trials(task, budget.target()))?.install(|| {
            mcctl_engine::sample_raw_trials(&*backends[0], task, &inputs, |layer_responses| {
                Ok(layer_responses
                    .iter()
                    .flatten()
                    .try_for_each(|response| stdout.write_all(&response.to_le_bytes()))?)
            })
        })?;
    }
    Ok(stdout.flush()?)
}
