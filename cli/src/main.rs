//! The `mcctl` command: parses arguments, calls `mcctl-client` or `mcctl-analysis`, and prints the result.

mod commands;
mod dashboard;
mod error;
mod format;
mod output;
mod preprocess_args;
mod progress;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use mcctl_client::{Client, ClientOptions};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

use commands::*;
use error::{INVALID_INPUT_EXIT_CODE, Result};

/// A login node may have many cores but a low process limit.
const MAX_COMPUTE_THREAD_COUNT: usize = 8;

/// Monte Carlo dropout sweeps: trains networks, samples trials, and reports their variability.
///
/// State is stored in $MCCTL_HOME. Exit codes: 0 success, 1 failure, 2 invalid input.
#[derive(Parser)]
#[command(name = "mcctl", version)]
enum Command {
    Init(init::InitArgs),
    Plan(plan::PlanArgs),
    Submit(submit::SubmitArgs),
    Run(run::RunArgs),
    Status(status::StatusArgs),
    Workers(workers::WorkersArgs),
    Logs(logs::LogsArgs),
    Wait(wait::WaitArgs),
    Cancel(cancel::CancelArgs),
    Retry(retry::RetryArgs),
    Report(report::ReportArgs),
    Analyze(analyze::AnalyzeArgs),
    Compare(compare::CompareArgs),
    Export(export::ExportArgs),
    Shutdown(shutdown::ShutdownArgs),
    Completions(completions::CompletionsArgs),
    Man(man::ManArgs),
    Schema(schema::SchemaArgs),
    Pack(pack::PackArgs),
    Unpack(unpack::UnpackArgs),
    Gc(gc::GcArgs),
    Doctor(doctor::DoctorArgs),
    Metrics(metrics::MetricsArgs),
    #[command(hide = true)]
    Coordinator(coordinator::CoordinatorArgs),
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        // A usage error quotes the arguments, which may contain control characters.
        Err(error) if error.use_stderr() => {
            output::print_note(error.render().to_string().trim_end());
            return ExitCode::from(INVALID_INPUT_EXIT_CODE);
        }
        Err(help) => help.exit(),
    };
    init_logging(&command);
    let thread_count = match command {
        Command::Coordinator(_) => 1,
        _ => std::thread::available_parallelism().map_or(1, usize::from).min(MAX_COMPUTE_THREAD_COUNT),
    };
    _ = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build_global();
    match run_in_runtime(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::print_note(format!("error: {:#}", error.cause));
            ExitCode::from(error.exit_code)
        }
    }
}

fn init_logging(command: &Command) {
    let (default_filter, writer) = match command {
        Command::Coordinator(args) => ("info,async_nats=off", args.create_log_writer()),
        _ => ("warn", BoxMakeWriter::new(std::io::stderr)),
    };
    let filter = EnvFilter::try_from_env("MCCTL_LOG").unwrap_or_else(|_| default_filter.into());
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter).with_writer(writer);
    subscriber.with_ansi(false).with_target(false).log_internal_errors(false).init();
}

fn run_in_runtime(command: Command) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(dispatch_command(command));
    runtime.shutdown_background();
    result
}

fn create_client() -> Result<Client> {
    Ok(Client::new(&ClientOptions::default())?.with_event_handler(progress::create_event_handler()))
}

async fn dispatch_command(command: Command) -> Result<()> {
    match command {
        Command::Init(args) => args.run(),
        Command::Plan(args) => args.run(&create_client()?).await,
        Command::Submit(args) => args.run(&create_client()?).await,
        Command::Run(args) => args.run(&create_client()?).await,
        Command::Status(args) => args.run(&create_client()?).await,
        Command::Workers(args) => args.run(&create_client()?).await,
        Command::Logs(args) => args.run(&create_client()?).await,
        Command::Wait(args) => args.run(&create_client()?).await,
        Command::Cancel(args) => args.run(&create_client()?).await,
        Command::Retry(args) => args.run(&create_client()?).await,
        Command::Report(args) => args.run(&create_client()?).await,
        Command::Analyze(args) => args.run(),
        Command::Compare(args) => args.run(&create_client()?).await,
        Command::Export(args) => args.run(&create_client()?).await,
        Command::Shutdown(args) => args.run(&create_client()?).await,
        Command::Completions(args) => args.run(Command::command()),
        Command::Man(args) => args.run(),
        Command::Schema(args) => args.run(),
        Command::Pack(args) => args.run(&create_client()?).await,
        Command::Unpack(args) => args.run(&create_client()?).await,
        Command::Gc(args) => args.run(&create_client()?).await,
        Command::Doctor(args) => args.run(&create_client()?).await,
        Command::Metrics(args) => args.run(create_client()?).await,
        Command::Coordinator(args) => args.run().await,
    }
}
