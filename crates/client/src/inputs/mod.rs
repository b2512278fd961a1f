//! Loads the inputs that a sweep file names, and plans the sweep. Only clients read users' input files.

mod blobs;
mod dataset;
mod files;
mod source_sweep;
mod splits;
mod stimuli;
mod weights;

use mcctl_spec::{Augmentation, Plan, PlanInputs, SweepFile};

use crate::client::Client;
use crate::error::Result;
use crate::memory::check_memory;
use blobs::InputBlobs;
pub(crate) use dataset::DownloadPolicy;
pub use files::read_sweep_file;
use source_sweep::SourceSweep;

/// A validated sweep and its inputs, ready for [`Client::submit_sweep`].
pub struct PreparedSweep {
    pub(crate) plan: Plan,
    pub(crate) blobs: InputBlobs,
    /// Whether the CIFAR-10 download was skipped. If so, `plan` is only valid for estimates.
    pub(crate) needs_download: bool,
}

/// Loads the data set, weights and stimuli of `sweep_file`, builds its plan, and checks its memory requirement.
pub(crate) fn load_inputs(
    client: &Client,
    sweep_file: &SweepFile,
    download_policy: DownloadPolicy,
) -> Result<PreparedSweep> {
    let mut blobs = InputBlobs::default();
    let source_sweep = SourceSweep::find(client, sweep_file)?;
    let dataset = dataset::load_dataset(client, sweep_file, source_sweep.as_ref(), download_policy)?;
    let mut inputs = PlanInputs::new(match &dataset {
        None => mcctl_data::get_cifar10_summary(sweep_file.settings().data.image_limit),
        Some((source_name, dataset)) => {
            dataset.to_summary(source_name.clone(), blobs.insert(dataset.images.encode()?))
        }
    });
    inputs.augmentation = dataset.as_ref().map_or(Augmentation::PAPER, |(_, dataset)| dataset.augmentation);
    sweep_file.validate_against_data(&inputs.data)?;
    let needs_download = dataset.is_none();
    // Consumes `dataset`, so that the decoded images are freed before the other inputs are loaded.
    let duplicate_counts = dataset
        .map(|(_, dataset)| splits::check_folds(sweep_file, &inputs.data, &dataset.images))
        .transpose()?;
    if let Some(source_sweep) = &source_sweep {
        source_sweep.import_inputs(sweep_file, &mut inputs, &mut blobs)?;
    }
    weights::import_weights(client.store(), sweep_file, &mut inputs, &mut blobs)?;
    stimuli::load_stimuli(sweep_file, &mut inputs, &mut blobs)?;
    let mut plan = sweep_file.build_plan(&inputs)?;
    plan.duplicate_test_image_counts = duplicate_counts.unwrap_or_default();
    if let Some(source_sweep) = &source_sweep {
        source_sweep.reuse_networks(&mut plan);
    }
    check_memory(client, sweep_file, &plan)?;
    Ok(PreparedSweep { plan, blobs, needs_download })
}
