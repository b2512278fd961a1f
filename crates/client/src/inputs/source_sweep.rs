//! Reuses the images, weights, stimuli and networks of the stored sweep that `data.source = "sweep:ID"` names.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Context;
use bytes::Bytes;
use mcctl_data::{Dataset, LabeledImages, SubsetOptions};
use mcctl_spec::settings::{DataSource, StimulusSource};
use mcctl_spec::{Analysis, Digest, Plan, PlanInputs, StimulusTable, SweepFile};
use mcctl_store::JournalIndex;

use super::blobs::InputBlobs;
use crate::client::Client;
use crate::error::Result;

/// The stored sweep that a sweep file's `data.source` references.
pub struct SourceSweep<'a> {
    client: &'a Client,
    plan: Plan,
}

impl<'a> SourceSweep<'a> {
    /// Returns `None` if the `data.source` of `sweep_file` is not a sweep.
    pub fn find(client: &'a Client, sweep_file: &SweepFile) -> Result<Option<Self>> {
        let DataSource::Sweep(id_or_name) = &sweep_file.settings().data.source else { return Ok(None) };
        let journal = JournalIndex::read(client.store())?;
        let sweep = client.find_sweep(&journal, id_or_name).map_err(|error| {
            let fix = "unpack that sweep first, or specify one derived from it; see `mcctl status`";
            sweep_file.create_error("data.source", format!("`data.source`: {error}"), fix)
        })?;
        Ok(Some(Self { client, plan: client.store().read_plan(sweep.submission.plan_digest)? }))
    }

    /// Returns the name of the sweep's original data source, and its data set.
    pub fn load_dataset(&self, subset_options: SubsetOptions) -> Result<(String, Dataset)> {
        let data_summary = &self.plan.data;
        let dataset = Dataset {
            images: LabeledImages::decode(&Bytes::from(self.read_blob(data_summary.digest)?))?,
            class_names: data_summary.class_names.clone(),
            notes: Vec::new(),
            augmentation: self.plan.augmentation,
        };
        Ok((data_summary.source.clone(), dataset.select_subset(subset_options)))
    }

    /// Adds the sweep's stored weights and stimuli to `inputs`, so that their original paths are not opened.
    pub fn import_inputs(
        &self,
        sweep_file: &SweepFile,
        inputs: &mut PlanInputs,
        blobs: &mut InputBlobs,
    ) -> Result<()> {
        let plan = &self.plan;
        // The stored text is not the caller's input, so a parse error is not an `Error::Config`.
        let source_sweep_file =
            SweepFile::parse(Path::new(&plan.name), &plan.source_text).map_err(anyhow::Error::from)?;
        for (resolved_point, point) in source_sweep_file.resolve_points().zip(&plan.points) {
            let settings = resolved_point.settings;
            let weights_digest = point
                .models
                .iter()
                .find_map(|model| plan.runs[model.run_index].training_config.get_imported_weights_digest());
            inputs.weight_digests.extend(settings.model.weights_path.clone().zip(weights_digest));
            for (kind, analysis_settings) in settings.list_variability_tables() {
                let StimulusSource::Named(name) = &analysis_settings.stimuli else { continue };
                let analysis = point
                    .models
                    .iter()
                    .flat_map(|model| &plan.schedules[model.schedule_index].measurements)
                    .map(|&(_, measurement_index)| &plan.measurements[measurement_index].analysis)
                    .find(|analysis| analysis.kind() == kind);
                let is_loaded = inputs.stimulus_tables.iter().any(|table| table.name == *name);
                if !is_loaded
                    && source_sweep_file.find_stimulus_set(name) == sweep_file.find_stimulus_set(name)
                {
                    inputs
                        .stimulus_tables
                        .extend(analysis.and_then(|analysis| self.build_stimulus_table(name, analysis)));
                }
            }
        }
        for digest in plan.list_input_digests().into_iter().filter(|&digest| digest != plan.data.digest) {
            blobs.insert(self.read_blob(digest)?);
        }
        Ok(())
    }

    /// Sets the retrain index of each run in `plan` to that of the source sweep's run with the same training
    /// config. Warns if no run matches.
    pub fn reuse_networks(&self, plan: &mut Plan) {
        let source_runs: HashMap<_, _> = self
            .plan
            .runs
            .iter()
            .map(|run| (run.with_retrain_index(0).training_config.digest, run))
            .collect();
        let mut has_shared_network = false;
        for run in &mut plan.runs {
            if let Some(source_run) = source_runs.get(&run.training_config.digest) {
                run.training_config = source_run.training_config.clone();
                has_shared_network = true;
            }
        }
        if !has_shared_network {
            self.client.emit_warnings([format!(
                "this file uses the images of {}, but none of its networks. To measure those networks, keep the \
                 seeds, [data], [model], [train] and device of the file that `mcctl unpack` wrote",
                self.plan.name
            )]);
        }
    }

    /// If the plan has no table for the stimuli of `analysis`, names them by index.
    fn build_stimulus_table(&self, name: &str, analysis: &Analysis) -> Option<StimulusTable> {
        let (stimulus_names, parameters) = match self.plan.find_stimulus_table(analysis) {
            Some(table) => (table.stimulus_names.clone(), table.parameters.clone()),
            None => ((0..analysis.stimulus_count()).map(|index| index.to_string()).collect(), Vec::new()),
        };
        Some(StimulusTable {
            name: name.into(),
            images_digest: analysis.get_stored_stimuli_digest()?,
            stimulus_names,
            parameters,
        })
    }

    fn read_blob(&self, digest: Digest) -> anyhow::Result<Vec<u8>> {
        self.client.store().read_blob(digest)?.with_context(|| {
            format!("an input of {} is missing or corrupt; unpack or submit it again", self.plan.name)
        })
    }
}
