//! Round-trips every serialized type as release 0.1.0 stored it in `tests/stores/1-complete`.
//!
//! A renamed `Option` field decodes as `None` with no error, so each stored value is decoded and re-encoded,
//! and every original field must be preserved.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use mcctl_spec::settings::NoiseKind;
use mcctl_spec::{
    Analysis, Augmentation, Digest, Plan, TaskId, TaskIndex, TaskOperation, TaskOutput, TaskResult, codec,
};
use mcctl_stats::saturation::DecoderResult;
use mcctl_stats::{
    AccuracyCounts, EpochSummary, LayerSummary, LayerSums, PopulationStatistics, ShuffleCounts,
};
use mcctl_store::{PackManifest, PackReader, Record};
use rmpv::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The size of a journal frame's marker, length and checksum.
const FRAME_HEADER_BYTES: usize = 16;

/// For each field's path, whether any stored value sets it.
#[derive(Default)]
struct FieldCoverage(BTreeMap<String, bool>);

impl FieldCoverage {
    fn decode_and_check_round_trip<T: Serialize + DeserializeOwned>(
        &mut self,
        type_name: &str,
        bytes: &[u8],
    ) -> T {
        let decoded = codec::decode(bytes).unwrap_or_else(|error| panic!("{type_name}: {error}"));
        let parse_value = |mut bytes: &[u8]| rmpv::decode::read_value(&mut bytes).unwrap();
        self.assert_fields_preserved(type_name, &parse_value(bytes), &parse_value(&codec::encode(&decoded)));
        decoded
    }

    /// `actual` may have additional, newer fields.
    fn assert_fields_preserved(&mut self, path: &str, stored: &Value, actual: &Value) {
        let is_unset = stored.is_nil() || stored.as_array().is_some_and(Vec::is_empty);
        *self.0.entry(path.into()).or_default() |= !is_unset;
        match (stored, actual) {
            (Value::Map(stored), Value::Map(actual)) => {
                for (key, value) in stored {
                    let path = format!("{path}.{}", key.as_str().unwrap());
                    let field = actual.iter().find(|(actual_key, _)| actual_key == key);
                    self.assert_fields_preserved(
                        &path,
                        value,
                        &field.unwrap_or_else(|| panic!("missing field {path}")).1,
                    );
                }
            }
            (Value::Array(stored), Value::Array(actual)) if stored.len() == actual.len() => {
                stored
                    .iter()
                    .zip(actual)
                    .for_each(|(stored, actual)| self.assert_fields_preserved(path, stored, actual));
            }
            // Compare as text, so that NaN equals NaN.
            _ => assert_eq!(format!("{stored:?}"), format!("{actual:?}"), "{path}"),
        }
    }

    fn decode_result(&mut self, plan: &Plan, task_index: TaskIndex, result: &TaskResult) {
        let summary_bytes = &result.summary;
        match (task_index.operation, result.output) {
            (_, TaskOutput::Diverged) => assert!(summary_bytes.is_empty()),
            (TaskOperation::Train, _) => {
                _ = self.decode_and_check_round_trip::<EpochSummary>("epoch", summary_bytes)
            }
            (TaskOperation::Measure { measurement_index, .. }, _) => match plan.measurements
                [measurement_index]
                .analysis
            {
                Analysis::Variability(_) => {
                    _ = self.decode_and_check_round_trip::<Vec<LayerSummary>>("variability", summary_bytes)
                }
                Analysis::Population { .. } => {
                    _ = self
                        .decode_and_check_round_trip::<Vec<PopulationStatistics>>("population", summary_bytes)
                }
                Analysis::Accuracy { .. } => {
                    _ = self.decode_and_check_round_trip::<AccuracyCounts>("accuracy", summary_bytes)
                }
                Analysis::Shuffle { .. } => {
                    _ = self.decode_and_check_round_trip::<ShuffleCounts>("shuffle", summary_bytes)
                }
                Analysis::Saturation { .. } => {
                    _ = self.decode_and_check_round_trip::<Vec<DecoderResult>>("saturation", summary_bytes)
                }
            },
        }
        if let TaskOutput::Measured { array_blob: Some(array_digest) } = result.output {
            self.decode_and_check_round_trip::<Vec<LayerSums>>("sums", &read_blob(array_digest).unwrap());
        }
    }
}

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stores/1-complete").join(name)
}

fn read_blob(digest: Digest) -> Option<Vec<u8>> {
    fs::read(get_fixture_path(&format!("home/blobs/{digest}"))).ok()
}

/// Returns the results, and the plans of the sweeps that have not been deleted.
fn read_journal(coverage: &mut FieldCoverage) -> (HashMap<TaskId, TaskResult>, BTreeMap<String, Plan>) {
    let journal_bytes = fs::read(get_fixture_path("home/journal/1")).unwrap();
    let (mut remainder, mut results, mut plans) = (&journal_bytes[..], HashMap::new(), BTreeMap::new());
    while !remainder.is_empty() {
        let payload_length = u32::from_le_bytes(remainder[4..8].try_into().unwrap()) as usize;
        let payload;
        (payload, remainder) = remainder[FRAME_HEADER_BYTES..].split_at(payload_length);
        match coverage.decode_and_check_round_trip("record", payload) {
            Record::Submitted(submission) => {
                let plan = read_blob(submission.plan_digest)
                    .map(|bytes| coverage.decode_and_check_round_trip::<Plan>("plan", &bytes));
                plans.extend(plan.map(|plan| (submission.name, plan)));
            }
            Record::Result(result) => _ = results.insert(result.task_id, result),
            _ => {}
        }
    }
    (results, plans)
}

fn list_tasks(plan: &Plan) -> impl Iterator<Item = TaskIndex> {
    let list_epochs = |run| (0..=plan.get_schedule(run).last_epoch()).map(move |epoch| (run, epoch));
    (0..plan.runs.len()).flat_map(list_epochs).flat_map(|(run, epoch)| plan.list_dependent_tasks(run, epoch))
}

#[test]
fn every_stored_field_is_decoded_and_every_optional_one_is_set() {
    let mut coverage = FieldCoverage::default();
    let (results, plans) = read_journal(&mut coverage);
    for plan in plans.values() {
        for task_index in list_tasks(plan) {
            results
                .get(&plan.compute_task_id(task_index))
                .into_iter()
                .for_each(|result| coverage.decode_result(plan, task_index, result));
        }
    }
    // The manifest is the archive's last entry, and its first field is `id`.
    let pack_bytes = fs::read(get_fixture_path("full.mcctl")).unwrap();
    let manifest_offset = pack_bytes.windows(4).rposition(|bytes| bytes == b"\x86\xA2id").unwrap();
    let manifest: PackManifest =
        coverage.decode_and_check_round_trip("manifest", &pack_bytes[manifest_offset..]);
    assert_eq!(manifest.plan, PackReader::open(&get_fixture_path("full.mcctl")).unwrap().manifest.plan);

    for path in [
        "record.Submitted",
        "record.Ended.failures.cause",
        "record.Forgotten",
        "record.Result.product.Measured.detail",
    ] {
        assert_eq!(coverage.0.get(path), Some(&true), "{path}");
    }
    let unset_fields =
        coverage.0.iter().filter(|(path, is_set)| !**is_set && !path.starts_with("manifest.plan.cluster"));
    // A status is stored only after its sweep has completed, which clears these two fields.
    assert_eq!(
        unset_fields.map(|(path, _)| path).collect_vec(),
        ["record.Ended.eta_seconds", "record.Ended.waiting"]
    );
}

#[test]
fn stored_settings_hash_to_their_stored_ids() {
    let (results, plans) = read_journal(&mut FieldCoverage::default());
    let mut completed_task_counts = Vec::new();
    for (name, plan) in &plans {
        for run in &plan.runs {
            assert_eq!(
                Digest::hash_value(&run.training_config.value),
                run.training_config.digest,
                "{name}: {:?}",
                run.training_config.value
            );
            assert_eq!(run.training_config.augmentation, Augmentation::PAPER);
        }
        for measurement in &plan.measurements {
            assert_eq!(
                Digest::hash_value(&measurement.value),
                measurement.digest,
                "{name}: {:?}",
                measurement.value
            );
        }
        completed_task_counts.push((
            name.as_str(),
            list_tasks(plan)
                .filter(|&task_index| results.contains_key(&plan.compute_task_id(task_index)))
                .count(),
        ));
    }
    assert_eq!(completed_task_counts, [("full", 30), ("imported", 1), ("retrained", 3), ("sites", 0)]);
    let noise_kinds =
        plans["full"].runs.iter().map(|run| run.training_config.architecture.noise).unique().collect_vec();
    assert_eq!(noise_kinds, [NoiseKind::Dropout, NoiseKind::Channel, NoiseKind::Gaussian]);
    assert_eq!(plans["retrained"].runs[0].training_config.retrain_index, 1);
    assert!(plans["imported"].runs[0].training_config.get_imported_weights_digest().is_some());
}

/// Detects two fields of the same type with swapped names, which a round trip would not detect.
#[test]
fn stored_cluster_settings_match_the_stored_sweep_file() {
    for (name, plan) in read_journal(&mut FieldCoverage::default()).1 {
        let sweep_file = mcctl_spec::SweepFile::parse(Path::new(&name), &plan.source_text).unwrap();
        assert_eq!(sweep_file.settings().cluster, plan.cluster, "{name}");
    }
}
