//! The progress and partial results of one model, read lazily from the journal.

use mcctl_spec::{Analysis, Model, Plan, StimulusConfig, TaskIndex, TaskOperation, TaskOutput, codec};
use mcctl_stats::{EpochSummary, LayerSummary};
use mcctl_store::{CompletionState, JournalIndex, ResultLookup};
use serde::de::DeserializeOwned;

const MAX_CURVE_POINTS: u32 = 100;

/// The progress of one fold of one grid point.
pub struct ModelProgress<'a> {
    /// The last epoch that has been trained.
    pub trained_epoch: u32,
    /// The last epoch that is planned.
    pub last_epoch: u32,
    /// The number of measurement tasks whose weights are available but that have no result.
    pub ready_task_count: usize,
    pub has_diverged: bool,
    /// Whether the model's variant skips this fold.
    pub is_skipped: bool,
    journal: &'a JournalIndex,
    plan: &'a Plan,
    run_index: usize,
    latest_variability_task: Option<TaskIndex>,
}

impl<'a> ModelProgress<'a> {
    pub(crate) fn new(journal: &'a JournalIndex, plan: &'a Plan, model: Model) -> Self {
        let schedule = &plan.schedules[model.schedule_index];
        let mut progress = Self {
            trained_epoch: 0,
            last_epoch: schedule.last_epoch(),
            ready_task_count: 0,
            has_diverged: false,
            is_skipped: schedule.retained_epochs.is_empty(),
            journal,
            plan,
            run_index: model.run_index,
            latest_variability_task: None,
        };
        let is_baseline_variability = |measurement_index: usize| {
            let measurement = &plan.measurements[measurement_index];
            measurement.test_dropout.is_none()
                && matches!(
                    measurement.analysis,
                    Analysis::Variability(StimulusConfig { contrast: 1.0, input_noise: 0.0, .. })
                )
        };
        journal.visit_tasks(plan, model.run_index, (0, None), |task_index, state| {
            match (state, task_index.operation) {
                _ if task_index.epoch > progress.last_epoch => {}
                (CompletionState::Done(TaskOutput::Diverged), _) => progress.has_diverged = true,
                (CompletionState::Done(_), TaskOperation::Train) => progress.trained_epoch = task_index.epoch,
                (CompletionState::Done(_), TaskOperation::Measure { measurement_index, shard_index: 0 })
                    if is_baseline_variability(measurement_index) =>
                {
                    progress.latest_variability_task = Some(task_index)
                }
                (CompletionState::Ready(_), TaskOperation::Measure { .. }) => progress.ready_task_count += 1,
                _ => {}
            }
        });
        progress
    }

    /// Returns the loss and accuracy of `epoch`, or `None` if it has no result.
    pub fn read_epoch_summary(&self, epoch: u32) -> Option<EpochSummary> {
        self.read_summary(TaskIndex::train(self.run_index, epoch))
    }

    /// Returns `(epoch, training loss)` for up to 100 evenly spaced epochs, latest first.
    pub fn read_loss_curve(&self) -> Vec<(f64, f64)> {
        let stride = self.trained_epoch.div_ceil(MAX_CURVE_POINTS).max(1) as usize;
        let epochs = (1..=self.trained_epoch).rev().step_by(stride);
        epochs.filter_map(|epoch| Some((epoch.into(), self.read_epoch_summary(epoch)?.loss))).collect()
    }

    /// Returns the epoch and per-layer statistics of the latest variability measurement with the training dropout
    /// rate and unmodified stimuli. Only its first shard is read.
    pub fn read_latest_variability(&self) -> Option<(u32, Vec<LayerSummary>)> {
        self.latest_variability_task
            .and_then(|task_index| Some((task_index.epoch, self.read_summary(task_index)?)))
    }

    fn read_summary<T: DeserializeOwned>(&self, task_index: TaskIndex) -> Option<T> {
        codec::decode(&self.journal.read_result(self.plan.compute_task_id(task_index)).ok()?.summary).ok()
    }
}
