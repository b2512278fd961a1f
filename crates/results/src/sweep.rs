//! The results of a whole sweep.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use mcctl_spec::{Hardware, Plan, Status, TrainingConfig};
use mcctl_stats::{LayerSummary, LayerSums};
use mcctl_store::{IntegrityChecker, JournalIndex, Store, StoredSweep};
use rayon::prelude::*;

use crate::error::ResultsError;
use crate::model::{MeasuredValue, ModelResults, load_model, merge_layer_sums};

/// A snapshot of the stored results of a sweep, which need not be finished.
pub struct SweepResults {
    pub status: Status,
    pub plan: Plan,
    /// Ordered by grid point, then by fold.
    pub models: Vec<ModelResults>,
    store: Store,
    /// The cause of the first failure to load an array file. The files are large, so they are verified only on use.
    array_error: OnceLock<String>,
}

impl SweepResults {
    /// Loads every model's summaries, in parallel. Fails if results that `sweep` had when it ended are lost.
    pub fn load(journal_index: &JournalIndex, sweep: &StoredSweep) -> Result<Self, ResultsError> {
        let store = journal_index.store().clone();
        let plan = store.read_plan(sweep.submission.plan_digest);
        let plan = plan.map_err(|error| ResultsError::UnreadablePlan(error.into()))?;
        let load_models = || {
            let model_indices = (0..plan.points.len() * plan.fold_count).into_par_iter();
            model_indices
                .map(|index| {
                    load_model(journal_index, &plan, index / plan.fold_count, index % plan.fold_count)
                })
                .collect::<anyhow::Result<_>>()
        };
        let ((total_workload, completed_workload), models) =
            rayon::join(|| journal_index.compute_workloads(&plan), load_models);
        let mut status = sweep.submission.build_status(&plan, total_workload, completed_workload);
        if let Some(final_status) = &sweep.final_status {
            if status.completed_task_count < final_status.completed_task_count {
                let check_result = IntegrityChecker::new(journal_index).check_results(sweep);
                check_result.map_err(|error| ResultsError::LostResults(error.into()))?;
            }
            // Other sweeps may have computed more of this sweep's tasks since it ended.
            status = Status { completed_task_count: status.completed_task_count, ..final_status.clone() };
        }
        let models = models.map_err(|error| create_read_error(&status, format!("{error:#}")))?;
        Ok(Self { status, plan, models, store, array_error: OnceLock::new() })
    }

    /// Whether every planned result is present, and no array file has failed to load.
    pub fn is_complete(&self) -> bool {
        self.array_error.get().is_none() && self.models.iter().all(|model| model.missing_results.is_empty())
    }

    /// Fails if any call of [`Self::load_layer_sums`] has failed. Call it before publishing output that was derived
    /// without those arrays.
    pub fn check_array_errors(&self) -> Result<(), ResultsError> {
        self.array_error.get().map_or(Ok(()), |cause| Err(create_read_error(&self.status, cause.clone())))
    }

    /// Returns the models of `plan.points[point_index]`, indexed by fold.
    pub fn get_point_models(&self, point_index: usize) -> &[ModelResults] {
        &self.models[point_index * self.plan.fold_count..][..self.plan.fold_count]
    }

    /// Returns the architecture, data split and seed of `model`.
    pub fn get_training_config(&self, model: &ModelResults) -> &TrainingConfig {
        &self.plan.runs[self.plan.points[model.point_index].models[model.fold].run_index].training_config
    }

    /// Loads the per-neuron and per-pair sums of each layer of `measurement`: about 2 MB for the paper's network.
    pub fn load_layer_sums(
        &self,
        measurement: &MeasuredValue<Vec<LayerSummary>>,
    ) -> Result<Vec<LayerSums>, ResultsError> {
        merge_layer_sums(&self.store, &measurement.array_blob_digests).map_err(|error| {
            let cause = format!("{error:#}");
            _ = self.array_error.set(cause.clone());
            create_read_error(&self.status, cause)
        })
    }

    /// Returns the task count and total seconds on each kind of hardware. A task that several models share is
    /// counted once for each.
    pub fn sum_hardware_usage(&self) -> BTreeMap<&Hardware, (u64, f64)> {
        let mut usage_by_hardware = BTreeMap::<_, (u64, f64)>::new();
        for (hardware, (task_count, duration_seconds)) in
            self.models.iter().flat_map(|model| &model.hardware_usage)
        {
            let usage = usage_by_hardware.entry(hardware).or_default();
            *usage = (usage.0 + task_count, usage.1 + duration_seconds);
        }
        usage_by_hardware
    }

    /// Returns the versions of mcctl that computed the results.
    pub fn list_versions(&self) -> BTreeSet<&String> {
        self.models.iter().flat_map(|model| &model.mcctl_versions).collect()
    }
}

fn create_read_error(status: &Status, cause: String) -> ResultsError {
    ResultsError::UnreadableResult { sweep_name: status.name.clone(), sweep_id: status.id.clone(), cause }
}
