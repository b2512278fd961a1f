//! Runs a task on any back end. The engine defines the RNG keys, the order of operations and the checkpoint
//! contents; a back end implements the forward and backward passes.

mod classification;
mod condition;
mod context;
mod parallel;
mod population;
mod raw_trials;
mod saturation;
mod task_io;
mod training;
mod variability;

use anyhow::Result;
use mcctl_backend_api::{Backend, Progress};
use mcctl_spec::{Analysis, Task, TaskOutput, TaskPayload};
use mcctl_task_memory::ExecutionLimits;

use condition::Condition;
use context::{Diverged, TaskContext};
pub use raw_trials::sample_raw_trials;
pub use task_io::{TaskInputs, TaskOutcome};

/// Runs `task` in the current rayon pool. The pool's size does not affect the result.
pub fn run_task(
    backend: &dyn Backend,
    task: &Task,
    inputs: &TaskInputs,
    progress: &Progress,
) -> Result<TaskOutcome> {
    run_task_with_limits(backend, task, inputs, progress, ExecutionLimits::NONE)
}

/// Like [`run_task`], with the same result, but with memory use bounded by `limits`.
pub fn run_task_with_limits(
    backend: &dyn Backend,
    task: &Task,
    inputs: &TaskInputs,
    progress: &Progress,
    limits: ExecutionLimits,
) -> Result<TaskOutcome> {
    limits.install(|| dispatch_task(backend, task, inputs, progress, limits.band_height))
}

fn dispatch_task(
    backend: &dyn Backend,
    task: &Task,
    inputs: &TaskInputs,
    progress: &Progress,
    band_height: Option<usize>,
) -> Result<TaskOutcome> {
    let context = TaskContext::new(backend, task, inputs, progress)?;
    let outcome = match &task.payload {
        TaskPayload::Train => training::train_epoch(&context),
        TaskPayload::Measure { measurement, stimulus_range } => {
            let (shard, test_dropout) = (stimulus_range.clone(), measurement.test_dropout);
            match measurement.analysis {
                Analysis::Variability(stimulus_config) => {
                    let condition = Condition::new(&context, stimulus_config, test_dropout, shard)?;
                    variability::measure_variability(&condition)
                }
                Analysis::Population { stimulus_config, ref steps } => {
                    let condition = Condition::new(&context, stimulus_config, test_dropout, shard)?;
                    population::measure_population(&condition, steps)
                }
                Analysis::Accuracy { trial_count, .. } => {
                    classification::measure_accuracy(&context, test_dropout, shard, trial_count)
                }
                Analysis::Shuffle { trial_count, .. } => {
                    classification::measure_shuffle(&context, test_dropout, shard, trial_count, band_height)
                }
                Analysis::Saturation {
                    ref neuron_counts,
                    subset_count,
                    train_image_count,
                    test_image_count,
                    trial_count,
                } => saturation::measure_saturation(
                    &context,
                    test_dropout,
                    neuron_counts,
                    subset_count,
                    [train_image_count, test_image_count],
                    trial_count,
                ),
            }
        }
    };
    match outcome {
        Err(error) if error.is::<Diverged>() => {
            Ok(TaskOutcome { output: TaskOutput::Diverged, summary: Vec::new(), blobs: Vec::new() })
        }
        result => result,
    }
}
