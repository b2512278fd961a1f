//! Times the report of a 6-fold, 20-point sweep at the paper's size, and fails if it is too slow.
//!
//! With a directory as its argument, it writes the report there.

#[path = "../tests/synthetic/mod.rs"]
mod synthetic;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use mcctl_results::SweepResults;
use mcctl_store::JournalIndex;

const MAX_ELAPSED_SECONDS: f64 = 3.0;
const GRID_TOML: &str = r#"
[grid]
"train.l2" = [1e-6, 1e-5, 1e-4, 1e-3, 1e-2]
"train.learning_rate" = [3e-5, 1e-4, 3e-4, 1e-3]
"#;

fn main() -> Result<ExitCode> {
    let temp_directory = tempfile::tempdir()?;
    let output_directory =
        std::env::args_os().nth(1).map_or(temp_directory.path().join("report"), PathBuf::from);
    let plan = synthetic::create_plan(&[include_str!("../../../cli/presets/paper.toml"), GRID_TOML].concat());
    let store =
        synthetic::populate_store(&temp_directory.path().join("home"), &plan, synthetic::Scenario::PAPER);

    let start_time = Instant::now();
    let journal_index = JournalIndex::read(&store)?;
    let results = SweepResults::load(&journal_index, &journal_index.sweeps()[0])?;
    let load_seconds = start_time.elapsed().as_secs_f64();
    mcctl_report::write_report(&results, &output_directory)?;
    mcctl_report::format_terminal_summary(&results);
    let elapsed_seconds = start_time.elapsed().as_secs_f64();

    anyhow::ensure!(results.is_complete(), "the synthetic sweep is incomplete");
    println!(
        "report of {} points x {} folds ({} tasks): {elapsed_seconds:.2} s, of which {load_seconds:.2} s reading; the limit is {MAX_ELAPSED_SECONDS} s",
        plan.points.len(),
        plan.fold_count,
        results.status.task_count
    );
    Ok(if elapsed_seconds <= MAX_ELAPSED_SECONDS { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
