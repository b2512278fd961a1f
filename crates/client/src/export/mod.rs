//! Exports one model's weights, and optionally its raw trials.

mod arrays;
mod options;
mod selection;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use itertools::Itertools;
use mcctl_data::{LabeledImages, StimulusImages};
use mcctl_model::weights::{decode_weights, encode_weights, initialize_weights};
use mcctl_model::{LayerInfo, Network};
use mcctl_recordings::MatArray;
use mcctl_spec::{Digest, Measurement, StimulusTable, Task, TaskPayload};
use mcctl_store::{IntegrityChecker, OutputDirectory, OutputKind};
use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::sweep::Sweep;
use crate::trials::TrialSampler;
use arrays::{ArrayWriter, write_mat_variables};
pub use options::{ArrayFormat, ExportOptions, TrialCondition};
use selection::{ExportSelection, describe_condition};

const MANIFEST_FILE_NAME: &str = "model.json";
const WEIGHTS_FILE_NAME: &str = "weights.safetensors";
const WEIGHTS_MAT_FILE_NAME: &str = "weights.mat";
const TRIALS_MAT_FILE_NAME: &str = "trials.mat";
const EXPORT_OUTPUT_KIND: OutputKind = OutputKind {
    description: "an export",
    manifest_name: MANIFEST_FILE_NAME,
    list_unverified_files: list_legacy_files,
};

impl Sweep {
    /// Writes the selected model to `output_directory`, replacing any previous export. Returns the written paths.
    pub fn export_model(&self, options: &ExportOptions, output_directory: &Path) -> Result<Vec<PathBuf>> {
        let plan = self.plan();
        let ExportSelection { point, model, measurement, epoch } = ExportSelection::new(plan, options)?;
        let training_config = &plan.runs[model.run_index].training_config.value;
        let parent_checkpoint = self.find_checkpoint(model.run_index, epoch).or_else(|error| {
            // If the checkpoint is missing because of corruption, report that instead.
            IntegrityChecker::new(&self.journal).check_results(&self.stored_sweep)?;
            Err(error)
        })?;
        let build_task = |payload| Task {
            id: Digest::default(),
            training_config: training_config.clone(),
            epoch,
            payload,
            parent: parent_checkpoint,
        };

        let architecture = &training_config.architecture;
        let network = Network::new(architecture, None);
        let encoded_weights = match build_task(TaskPayload::Train).get_input_weights_digest() {
            Some(digest) => self.read_blob(digest)?,
            None => encode_weights(
                &network,
                &initialize_weights(&network, training_config.seed, training_config.split.fold),
                0,
                None,
            )?,
        };
        let stimulus_table =
            measurement.and_then(|measurement| plan.find_stimulus_table(&measurement.analysis));
        let manifest = json!({
            "sweep": plan.name,
            "model": plan.describe_point(point),
            "fold": options.fold,
            "epoch": epoch,
            "input": architecture.input,
            "classes": plan.data.class_names,
            "channels": architecture.channels,
            "dropout": architecture.dropout,
            "noise": architecture.noise,
            "format": options.format,
            "trials": measurement.map(|measurement| describe_condition(measurement, architecture.get_common_dropout_rate())),
            "stimuli": stimulus_table.map(describe_stimuli),
        });
        let mut output = OutputDirectory::open(output_directory, EXPORT_OUTPUT_KIND)
            .with_context(|| format!("cannot write to {}", output_directory.display()))
            .map_err(Error::InvalidOutput)?;
        let is_mat = options.format == ArrayFormat::Mat;
        // This file is staged last, so detect a conflict before the trials are sampled.
        output
            .check_writable((is_mat && measurement.is_some()).then_some(TRIALS_MAT_FILE_NAME).as_slice())?;
        output.write(WEIGHTS_FILE_NAME, &encoded_weights)?;
        if is_mat {
            write_mat_weights(&mut output, &network, &decode_weights(&network, &encoded_weights)?)?;
        }
        if let Some(measurement) = measurement {
            let stimulus_range = 0..measurement.analysis.stimulus_count();
            let task = build_task(TaskPayload::Measure { measurement: measurement.clone(), stimulus_range });
            self.write_trials(&mut output, options.format, measurement, task).map_err(|error| {
                Error::TrialExport { output_directory: output_directory.into(), source: Box::new(error) }
            })?;
        }
        Ok(output.commit(manifest)?)
    }

    fn write_trials(
        &self,
        output: &mut OutputDirectory,
        format: ArrayFormat,
        measurement: &Measurement,
        task: Task,
    ) -> Result<()> {
        let (analysis, training_config) = (&measurement.analysis, &task.training_config);
        let (stimulus_count, trial_count) = (analysis.stimulus_count(), analysis.trial_count());
        let (images, image_indices, label_writer) = match analysis.get_stored_stimuli_digest() {
            Some(digest) => (
                StimulusImages::decode(&self.read_blob(digest)?.into())?,
                (0..stimulus_count).collect(),
                None,
            ),
            None => {
                let images =
                    LabeledImages::decode(&self.read_blob(training_config.split.data_digest)?.into())?;
                let indices = images.get_fold(&training_config.split).test_indices[..stimulus_count].to_vec();
                let labels = indices.iter().map(|&index| i64::from(images.labels[index]));
                let writer = ArrayWriter::from_values(output, format, "labels", &[stimulus_count], labels)?;
                (images.into(), indices, Some(writer))
            }
        };
        let shape =
            [stimulus_count, images.shape().height, images.shape().width, images.shape().channel_count];
        let pixels: Option<Vec<&[u8]>> =
            image_indices.iter().map(|&index| images.get_image_bytes(index)).collect();
        let stimulus_byte_writer = pixels
            .map(|pixels| ArrayWriter::from_values(output, format, "stimuli", &shape, pixels.concat()))
            .transpose()?;
        let layers = training_config.architecture.list_recorded_layers();
        let create_layer_writer = |layer: &LayerInfo| {
            let name = format!("layer_{}", layer.number);
            ArrayWriter::new(output, format, &name, &[stimulus_count, trial_count, layer.neuron_count()])
        };
        let mut float_writers: Vec<ArrayWriter<f32>> =
            layers.iter().map(create_layer_writer).try_collect()?;
        if stimulus_byte_writer.is_none() {
            let values = images.gather_normalized(&image_indices);
            float_writers.push(ArrayWriter::from_values(output, format, "stimuli", &shape, values)?);
        }
        let mut sampler = TrialSampler::start(self, training_config.compute, std::slice::from_ref(&task))?;
        for _ in 0..stimulus_count {
            let responses = sampler.read_stimulus(trial_count, &layers)?;
            float_writers
                .iter_mut()
                .zip(responses)
                .try_for_each(|(writer, responses)| writer.extend(responses))?;
        }
        sampler.finish()?;
        let variables = (float_writers.iter().map(|writer| writer.as_mat_variable(MatArray::F32)))
            .chain(stimulus_byte_writer.iter().map(|writer| writer.as_mat_variable(MatArray::U8)))
            .chain(label_writer.iter().map(|writer| writer.as_mat_variable(MatArray::I64)));
        write_mat_variables(output, TRIALS_MAT_FILE_NAME, variables.flatten())?;
        float_writers.into_iter().try_for_each(ArrayWriter::finish)?;
        stimulus_byte_writer.map_or(Ok(()), ArrayWriter::finish)?;
        label_writer.map_or(Ok(()), ArrayWriter::finish)
    }
}

fn describe_stimuli(table: &StimulusTable) -> Value {
    let parameters: Map<_, _> =
        table.parameters.iter().map(|(name, values)| (name.clone(), json!(values))).collect();
    json!({ "names": table.stimulus_names, "parameters": parameters })
}

fn write_mat_weights(output: &mut OutputDirectory, network: &Network, weights: &[f32]) -> Result<()> {
    let writers = network.list_parameters().into_iter().map(|parameter| {
        let (name, values) =
            (parameter.name.replace('.', "_"), weights[parameter.range.clone()].iter().copied());
        ArrayWriter::from_values(output, ArrayFormat::Mat, &name, &parameter.shape, values)
    });
    let writers: Vec<_> = writers.try_collect()?;
    let variables = writers.iter().filter_map(|writer| writer.as_mat_variable(MatArray::F32));
    write_mat_variables(output, WEIGHTS_MAT_FILE_NAME, variables)
}

/// Lists the files of an export in `directory` whose manifest predates checksums, including the manifest.
fn list_legacy_files(directory: &Path) -> Vec<String> {
    let manifest_bytes = fs::read(directory.join(MANIFEST_FILE_NAME)).unwrap_or_default();
    let manifest: Value = serde_json::from_slice(&manifest_bytes).unwrap_or_default();
    let required_keys = ["sweep", "model", "fold", "epoch", "channels", "format", "trials"];
    if required_keys.iter().any(|key| manifest.get(key).is_none()) {
        return Vec::new();
    }
    // In that format, `dropout` has one rate per layer, and every layer but the first has a file.
    let layer_count = manifest["dropout"].as_array().map_or(0, Vec::len);
    let layer_file_names = (2..=layer_count).map(|layer_number| format!("layer_{layer_number}.npy"));
    let array_file_names = match (manifest["format"] == "mat", manifest["trials"].is_object()) {
        (true, true) => vec![WEIGHTS_MAT_FILE_NAME.into(), TRIALS_MAT_FILE_NAME.into()],
        (true, false) => vec![WEIGHTS_MAT_FILE_NAME.into()],
        (false, true) => layer_file_names.chain(["stimuli.npy".into(), "labels.npy".into()]).collect(),
        (false, false) => Vec::new(),
    };
    array_file_names.into_iter().chain([MANIFEST_FILE_NAME.into(), WEIGHTS_FILE_NAME.into()]).collect()
}
