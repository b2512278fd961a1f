//! Imports the weight files that `model.weights` names.

use std::collections::HashSet;
use std::fs;

use mcctl_model::Network;
use mcctl_model::weights::{decode_weights, encode_weights};
use mcctl_spec::{PlanInputs, SweepFile};
use mcctl_store::Store;

use super::blobs::InputBlobs;
use super::files::check_file_size;
use crate::error::Result;

const MAX_WEIGHTS_FILE_BYTES: u64 = 4 << 30;

/// Validates each weight file against every architecture that uses it, and adds its canonical encoding to `blobs`.
/// Paths that are already in `inputs.weights` are read from `store`.
pub fn import_weights(
    store: &Store,
    sweep_file: &SweepFile,
    inputs: &mut PlanInputs,
    blobs: &mut InputBlobs,
) -> Result<()> {
    let (stored_digests, mut validated_models) = (inputs.weight_digests.clone(), HashSet::new());
    for point in sweep_file.resolve_points() {
        let model_settings = &point.settings.model;
        let Some(path) = &model_settings.weights_path else { continue };
        if !validated_models.insert((path.clone(), model_settings.channels.clone())) {
            continue;
        }
        let network = Network::new(&point.settings.build_architecture(&inputs.data), None);
        let resolved_path = sweep_file.resolve_path(path);
        let read_weights = || match stored_digests.get(path) {
            Some(&digest) => decode_weights(&network, &store.read_blob(digest)?.unwrap_or_default()),
            None => {
                check_file_size(&resolved_path, MAX_WEIGHTS_FILE_BYTES)?;
                decode_weights(&network, &fs::read(&resolved_path)?)
            }
        };
        let weights = read_weights().map_err(|error| {
            let problem = format!("`model.weights`: cannot use {}: {error:#}", resolved_path.display());
            let fix = "specify a safetensors file that matches `model.channels` and the data set";
            point.create_error(&["model.weights"], problem, fix)
        })?;
        inputs
            .weight_digests
            .insert(path.clone(), blobs.insert(encode_weights(&network, &weights, 0, None)?));
    }
    Ok(())
}
