//! Renders or reads the stimulus sets that a sweep file names.

use std::path::Path;

use mcctl_data::{GratingAxes, StimulusSet, read_stimuli, render_gratings};
use mcctl_spec::settings::{self, StimulusSource};
use mcctl_spec::{ImageShape, PlanInputs, StimulusTable, SweepFile};

use super::blobs::InputBlobs;
use crate::error::Result;

/// Loads each stimulus set that is not already in `inputs.stimuli`.
pub fn load_stimuli(sweep_file: &SweepFile, inputs: &mut PlanInputs, blobs: &mut InputBlobs) -> Result<()> {
    let shape = inputs.data.shape;
    for point in sweep_file.resolve_points() {
        for (kind, analysis_settings) in point.settings.list_variability_tables() {
            let StimulusSource::Named(name) = &analysis_settings.stimuli else { continue };
            if inputs.stimulus_tables.iter().any(|table| table.name == *name) {
                continue;
            }
            let StimulusSet { images, names, parameters } = match sweep_file.find_stimulus_set(name) {
                Some(set_settings) => load_stimulus_set(sweep_file, set_settings, shape).map_err(|error| {
                    let fix = format!("correct the stimulus set; the network's input is {shape} images");
                    sweep_file.create_stimulus_set_error(name, format!("{error:#}"), fix)
                })?,
                None => read_stimuli(&sweep_file.resolve_path(Path::new(name)), None, false, shape).map_err(|error| {
                    let key = format!("{kind}.stimuli");
                    let fix = format!(
                        "specify a number of test images, the name of a [stimuli.NAME] table, or the path \
                         of a directory of {shape} images"
                    );
                    point.create_error(&[&key], format!("`{key}`: {error:#}"), fix)
                })?,
            };
            let images_digest = blobs.insert(images.encode()?);
            inputs.stimulus_tables.push(StimulusTable {
                name: name.clone(),
                images_digest,
                stimulus_names: names,
                parameters,
            });
        }
    }
    Ok(())
}

fn load_stimulus_set(
    sweep_file: &SweepFile,
    set_settings: &settings::StimulusSet,
    shape: ImageShape,
) -> anyhow::Result<StimulusSet> {
    let settings::StimulusSet {
        source_path: source,
        table_path: table,
        resize,
        orientation,
        frequency,
        phase,
        contrast,
        size,
    } = set_settings;
    let table_path = table.as_ref().map(|path| sweep_file.resolve_path(path));
    match source {
        Some(source) => read_stimuli(&sweep_file.resolve_path(source), table_path.as_deref(), *resize, shape),
        None => render_gratings(GratingAxes { orientation, frequency, phase, contrast, size }, shape),
    }
}
