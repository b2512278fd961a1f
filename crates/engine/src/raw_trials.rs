//! Recomputes the individual trials of a variability task, for export.

use anyhow::{Context, Result, bail};
use mcctl_backend_api::{Backend, Progress, split_range_evenly};
use mcctl_spec::{Task, TaskPayload};
use mcctl_task_memory::batching::TRIALS_PER_BLOCK;
use ndarray::{ArrayView2, Axis};

use crate::condition::{CENTER_UNIT_SELECTOR, Condition, concatenate_layers};
use crate::context::TaskContext;
use crate::parallel::map_reduce_ordered;
use crate::task_io::TaskInputs;

/// Recomputes a variability task's trials. Calls `on_stimulus` for each stimulus in order, with one array of
/// shape `[trial, neuron]` per recorded layer.
pub fn sample_raw_trials(
    backend: &dyn Backend,
    task: &Task,
    inputs: &TaskInputs,
    mut on_stimulus: impl FnMut(Vec<ArrayView2<f32>>) -> Result<()>,
) -> Result<()> {
    let TaskPayload::Measure { measurement, stimulus_range } = &task.payload else {
        bail!("a training task has no trials")
    };
    let stimulus_config =
        measurement.analysis.stimulus_config().context("this analysis does not record every layer")?;
    let progress = Progress::default();
    let context = TaskContext::new(backend, task, inputs, &progress)?;
    let condition =
        Condition::new(&context, stimulus_config, measurement.test_dropout, stimulus_range.clone())?;
    let sample_stimuli = |stimulus_indices: &[usize]| {
        let chunks = split_range_evenly(stimulus_config.trial_count, TRIALS_PER_BLOCK)
            .map(|block| condition.sample_layer_responses(stimulus_indices, block, CENTER_UNIT_SELECTOR));
        concatenate_layers(&chunks.collect::<Result<Vec<_>>>()?, Axis(1))
    };
    let neuron_count: usize = condition.layers.iter().map(|layer| layer.info.neuron_count()).sum();
    let batch_plan = condition
        .get_batch_plan()
        .with_result_bytes(size_of::<f32>() * stimulus_config.trial_count * neuron_count);
    map_reduce_ordered(&condition.stimulus_indices, batch_plan, sample_stimuli, |responses_by_layer| {
        let view_stimulus_responses = |index| {
            responses_by_layer
                .iter()
                .map(|layer_responses| layer_responses.index_axis(Axis(0), index))
                .collect()
        };
        (0..responses_by_layer[0].len_of(Axis(0)))
            .try_for_each(|index| on_stimulus(view_stimulus_responses(index)))
    })
}
