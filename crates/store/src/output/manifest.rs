//! The JSON file in which an output directory lists the checksum of each file that mcctl wrote there.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use anyhow::Result;
use mcctl_spec::Digest;
use serde_json::Value;

const CHECKSUMS_KEY: &str = "checksums";

/// File checksums, keyed by path relative to the output directory.
pub type Checksums = BTreeMap<String, Digest>;

/// Serializes `document` with `checksums` as the file `manifest_name`. The manifest's checksum is computed
/// with that field set to zeros.
pub fn encode_manifest(mut document: Value, manifest_name: &str, mut checksums: Checksums) -> Result<String> {
    let mut render_manifest = |manifest_checksum: Digest| {
        checksums.insert(manifest_name.into(), manifest_checksum);
        document[CHECKSUMS_KEY] =
            checksums.iter().map(|(relative_path, hash)| (relative_path.clone(), hash.to_string())).collect();
        serde_json::to_string_pretty(&document).map(|manifest_json| manifest_json + "\n")
    };
    let manifest_checksum = Digest::hash_bytes(render_manifest(Digest::default())?.as_bytes());
    Ok(render_manifest(manifest_checksum)?)
}

/// Returns the expected hash of each file, including `manifest_name`, or `None` if `manifest_json` has no checksums.
pub fn decode_manifest(manifest_json: &str, manifest_name: &str) -> Option<Checksums> {
    let document: Value = serde_json::from_str(manifest_json).ok()?;
    let entries = document[CHECKSUMS_KEY]
        .as_object()?
        .iter()
        .filter(|(relative_path, _)| is_contained_path(relative_path));
    let mut checksums = Checksums::from_iter(entries.filter_map(|(relative_path, hash)| {
        Some((relative_path.clone(), Digest::from_hex(hash.as_str()?)?))
    }));
    let manifest_checksum = checksums.get_mut(manifest_name)?;
    let zeroed_json = manifest_json.replace(&manifest_checksum.to_string(), &Digest::default().to_string());
    if Digest::hash_bytes(zeroed_json.as_bytes()) == *manifest_checksum {
        *manifest_checksum = Digest::hash_bytes(manifest_json.as_bytes());
    }
    Some(checksums)
}

/// Whether `relative_path` is a nonempty relative path that cannot escape its directory.
pub fn is_contained_path(relative_path: &str) -> bool {
    !relative_path.is_empty()
        && Path::new(relative_path).components().all(|component| matches!(component, Component::Normal(_)))
}
