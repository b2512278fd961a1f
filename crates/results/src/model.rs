//! Loads one model's results from the store, and merges the shards of each measurement in order.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::AddAssign;

use anyhow::{Result, bail};
use mcctl_spec::{
    Analysis, Architecture, Digest, Hardware, Measurement, Model, Plan, TaskIndex, TaskKind, TaskOutput,
    TaskResult, codec,
};
use mcctl_stats::saturation::DecoderResult;
use mcctl_stats::{
    AccuracyCounts, EpochSummary, LayerSummary, LayerSums, PopulationStatistics, ShuffleCounts,
};
use mcctl_store::{CompletionState, JournalIndex, ResultLookup, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The stored results of one fold of one grid point.
///
/// Each analysis's measurements are in epoch order, and include only those whose every shard is complete.
#[derive(Default)]
pub struct ModelResults {
    /// An index into [`Plan::points`].
    pub point_index: usize,
    pub fold: usize,
    /// One training summary per completed epoch, starting with epoch 1.
    pub epoch_summaries: Vec<EpochSummary>,
    /// Each value has one entry for each of [`Architecture::list_recorded_layers`].
    pub variability: Vec<MeasuredValue<Vec<LayerSummary>>>,
    /// Each value has one entry for each of [`Architecture::list_recorded_layers`].
    pub population: Vec<MeasuredValue<Vec<PopulationStatistics>>>,
    pub accuracy: Vec<MeasuredValue<AccuracyCounts>>,
    pub shuffle: Vec<MeasuredValue<ShuffleCounts>>,
    pub saturation: Vec<MeasuredValue<Vec<DecoderResult>>>,
    /// The planned results that are not in the store. Empty for a complete model.
    pub missing_results: Vec<MissingResult>,
    /// The task count and total seconds on each kind of hardware.
    pub hardware_usage: BTreeMap<Hardware, (u64, f64)>,
    /// The versions of mcctl that computed the results.
    pub mcctl_versions: BTreeSet<String>,
}

/// The result of one measurement, merged over its shards.
pub struct MeasuredValue<T> {
    pub condition: MeasurementCondition,
    pub value: T,
    /// The digest of each shard's per-neuron and per-pair arrays.
    pub(crate) array_blob_digests: Vec<Digest>,
}

/// The epoch, dropout rate and analysis of a measurement.
#[derive(Clone, Debug, PartialEq)]
pub struct MeasurementCondition {
    /// The number of completed training epochs.
    pub epoch: u32,
    /// The effective dropout rate. `None` for training rates that differ between layers.
    pub test_dropout: Option<f64>,
    /// Whether the measurement uses the training rates.
    pub is_training_rate: bool,
    pub analysis: Analysis,
}

/// A planned result that is not in the store. It is serialized into `summary.json`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MissingResult {
    #[serde(rename = "work")]
    pub task_kind: TaskKind,
    /// For training, the first missing epoch.
    pub epoch: u32,
    /// Whether the cause is divergence, which a retry would reproduce.
    pub diverged: bool,
}

impl MeasurementCondition {
    /// Resolves the dropout rate of `measurement` for a network with `architecture`.
    pub fn new(epoch: u32, measurement: &Measurement, architecture: &Architecture) -> Self {
        Self {
            epoch,
            test_dropout: measurement.test_dropout.or(architecture.get_common_dropout_rate()),
            is_training_rate: measurement.test_dropout.is_none(),
            analysis: measurement.analysis.clone(),
        }
    }
}

pub(crate) fn load_model(
    journal_index: &JournalIndex,
    plan: &Plan,
    point_index: usize,
    fold: usize,
) -> Result<ModelResults> {
    let Model { run_index, schedule_index } = plan.points[point_index].models[fold];
    let (schedule, architecture) =
        (&plan.schedules[schedule_index], &plan.runs[run_index].training_config.architecture);
    let mut outputs = HashMap::new();
    journal_index.visit_tasks(plan, run_index, (0, None), |task, state| {
        if let CompletionState::Done(output) = state {
            outputs.insert(task, output);
        }
    });
    let mut model = ModelResults { point_index, fold, ..ModelResults::default() };
    let has_diverged = |task: &TaskIndex| outputs.get(task) == Some(&TaskOutput::Diverged);
    let is_usable = |task: &TaskIndex| outputs.contains_key(task) && !has_diverged(task);

    let mut diverged_epoch = None;
    for task in (1..=schedule.last_epoch()).map(|epoch| TaskIndex::train(run_index, epoch)) {
        if !is_usable(&task) {
            diverged_epoch = has_diverged(&task).then_some(task.epoch);
            model.missing_results.push(MissingResult {
                task_kind: TaskKind::Training,
                epoch: task.epoch,
                diverged: diverged_epoch.is_some(),
            });
            break;
        }
        let result = model.load_task_result(journal_index, plan, task)?;
        model.epoch_summaries.push(codec::decode(&result.summary)?);
    }
    for &(epoch, measurement_index) in &schedule.measurements {
        let (measurement, tasks) = (
            &plan.measurements[measurement_index],
            Vec::from_iter(plan.list_shard_tasks(run_index, epoch, measurement_index)),
        );
        let diverged = diverged_epoch.is_some_and(|diverged_epoch| diverged_epoch <= epoch)
            || tasks.iter().any(has_diverged);
        let condition = MeasurementCondition::new(epoch, measurement, architecture);
        if tasks.iter().all(is_usable) {
            let shard_results = tasks
                .iter()
                .map(|&task| model.load_task_result(journal_index, plan, task))
                .collect::<Result<Vec<_>>>()?;
            model.add_measurement(journal_index.store(), condition, &shard_results)?;
        } else {
            model.missing_results.push(MissingResult {
                task_kind: measurement.analysis.kind(),
                epoch,
                diverged,
            });
        }
    }
    model.missing_results.dedup();
    Ok(model)
}

impl ModelResults {
    /// Reads `task`'s result, and records its hardware and version.
    fn load_task_result(
        &mut self,
        journal_index: &JournalIndex,
        plan: &Plan,
        task: TaskIndex,
    ) -> Result<TaskResult> {
        let result = journal_index.read_result(plan.compute_task_id(task))?;
        let (task_count, total_seconds) = self.hardware_usage.entry(result.hardware.clone()).or_default();
        (*task_count, *total_seconds) = (*task_count + 1, *total_seconds + result.duration_seconds);
        self.mcctl_versions.insert(result.mcctl_version.clone());
        Ok(result)
    }

    fn add_measurement(
        &mut self,
        store: &Store,
        condition: MeasurementCondition,
        shard_results: &[TaskResult],
    ) -> Result<()> {
        let array_blob_digests =
            Vec::from_iter(shard_results.iter().flat_map(|shard| shard.output.list_blob_digests()));
        match condition.analysis {
            Analysis::Variability { .. } => {
                let value = match shard_results {
                    [shard] => codec::decode(&shard.summary)?,
                    _ => merge_layer_sums(store, &array_blob_digests)?
                        .iter()
                        .map(LayerSums::summarize)
                        .collect(),
                };
                self.variability.push(MeasuredValue { condition, value, array_blob_digests });
            }
            Analysis::Population { .. } => self.population.push(MeasuredValue {
                condition,
                value: codec::decode(&shard_results[0].summary)?,
                array_blob_digests,
            }),
            Analysis::Accuracy { .. } => self.accuracy.push(MeasuredValue {
                condition,
                value: sum_shards(shard_results)?,
                array_blob_digests,
            }),
            Analysis::Shuffle { .. } => self.shuffle.push(MeasuredValue {
                condition,
                value: sum_shards(shard_results)?,
                array_blob_digests,
            }),
            Analysis::Saturation { .. } => {
                self.saturation.push(MeasuredValue {
                    condition,
                    value: codec::decode(&shard_results[0].summary)?,
                    array_blob_digests,
                });
            }
        }
        Ok(())
    }
}

fn sum_shards<T: AddAssign + Default + DeserializeOwned>(shard_results: &[TaskResult]) -> Result<T> {
    let mut total = T::default();
    for shard in shard_results {
        total += codec::decode(&shard.summary)?;
    }
    Ok(total)
}

pub(crate) fn merge_layer_sums(store: &Store, array_blob_digests: &[Digest]) -> Result<Vec<LayerSums>> {
    let mut merged_layers: Vec<LayerSums> = Vec::new();
    for &digest in array_blob_digests {
        let Some(bytes) = store.read_blob(digest)? else {
            bail!("the stored array file {} is missing or corrupt", digest.to_short_hex())
        };
        let layers: Vec<LayerSums> = codec::decode(&bytes)?;
        if merged_layers.is_empty() {
            merged_layers = layers;
        } else {
            merged_layers.iter_mut().zip(layers).for_each(|(layer, shard_layer)| layer.merge(shard_layer));
        }
    }
    Ok(merged_layers)
}
