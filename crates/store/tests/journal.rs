//! Tests the journal, generations and blobs under corruption and full disks.

use std::fs;
use std::io::ErrorKind;

use mcctl_spec::Digest;
use mcctl_store::{Generation, JournalIndex, JournalWriter, Record, Store, Submission};
use tempfile::{TempDir, tempdir};

fn create_store() -> (TempDir, Store) {
    let directory = tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    store.create_directories().unwrap();
    (directory, store)
}

fn create_submission_record(id: &str) -> Record {
    Record::Submitted(Submission {
        id: id.into(),
        name: "same".into(),
        plan_digest: Digest::default(),
        submitted_at: 0,
        reused_task_count: 0,
    })
}

fn list_sweep_ids(store: &Store) -> Vec<String> {
    JournalIndex::read(store).unwrap().sweeps().iter().map(|sweep| sweep.submission.id.clone()).collect()
}

fn is_corrupt(store: &Store) -> bool {
    JournalIndex::read(store).unwrap().is_journal_corrupt()
}

#[test]
fn corruption_at_any_offset_loses_only_the_affected_record() {
    let (directory, store) = create_store();
    let mut writer = JournalWriter::new(&store, Generation::claim(&store, None).unwrap().unwrap());
    writer
        .commit(
            ["a", "b", "c"].map(create_submission_record).to_vec(),
            &mut JournalIndex::read(&store).unwrap(),
        )
        .unwrap();
    assert_eq!(JournalIndex::read(&store).unwrap().find_sweep("same").unwrap().submission.id, "c");
    let path = directory.path().join("journal/1");
    let intact_bytes = fs::read(&path).unwrap();
    let frame_bytes = intact_bytes.len() / 3;
    for offset in 0..intact_bytes.len() {
        let mut expected_ids = vec!["a", "b", "c"];
        fs::write(&path, &intact_bytes[..offset]).unwrap();
        assert_eq!(list_sweep_ids(&store), expected_ids[..offset / frame_bytes], "truncated at {offset}");
        assert!(!is_corrupt(&store), "truncated at {offset}");
        fs::write(&path, [&intact_bytes[..offset], &[0; 512]].concat()).unwrap();
        assert!(!is_corrupt(&store), "zeros from {offset}");
        fs::write(&path, [&intact_bytes[..offset], &intact_bytes[..frame_bytes]].concat()).unwrap();
        assert!(!is_corrupt(&store), "a failed write up to {offset}, and then a complete record");
        expected_ids.remove(offset / frame_bytes);
        for bit in 0..8 {
            let mut flipped_bytes = intact_bytes.clone();
            flipped_bytes[offset] ^= 1 << bit;
            fs::write(&path, flipped_bytes).unwrap();
            assert_eq!(list_sweep_ids(&store), expected_ids, "bit {bit} flipped at {offset}");
            assert!(is_corrupt(&store), "bit {bit} flipped at {offset}");
        }
    }
}

#[test]
fn repair_applies_only_to_preceding_corruption() {
    let (_directory, store) = create_store();
    let mut writer = JournalWriter::new(&store, Generation::claim(&store, None).unwrap().unwrap());
    let mut journal_index = JournalIndex::read(&store).unwrap();
    writer.commit(["a", "b", "c"].map(create_submission_record).to_vec(), &mut journal_index).unwrap();
    let path = store.get_journal_directory().join("1");
    let frame_bytes = fs::read(&path).unwrap().len() / 3;
    for frame_index in 0..2 {
        let mut bytes = fs::read(&path).unwrap();
        bytes[frame_index * frame_bytes..][..frame_bytes].fill(0);
        fs::write(&path, bytes).unwrap();
        assert!(
            JournalIndex::read(&store).unwrap().has_lost_records_since(&journal_index.summarize())
                && is_corrupt(&store)
        );
        writer
            .reload_index(&mut journal_index)
            .and_then(|()| writer.repair_journal(&mut journal_index))
            .unwrap();
        assert!(!is_corrupt(&store) && list_sweep_ids(&store).len() == 3);
    }
}

#[test]
fn write_on_a_full_disk_frees_only_the_required_reserve_files() {
    let (directory, store) = create_store();
    store.fill_reserve();
    let count_reserve_files = || fs::read_dir(directory.path().join("reserve")).unwrap().count();
    let create_io_error =
        |kind: ErrorKind| Err(anyhow::Error::from(std::io::Error::from(kind)).context("cannot write"));
    let file_count = count_reserve_files();
    assert!(store.write_with_reserve(|| create_io_error(ErrorKind::PermissionDenied)).is_err());
    let write = || {
        if count_reserve_files() > file_count - 2 {
            create_io_error(ErrorKind::QuotaExceeded)
        } else {
            Ok(())
        }
    };
    assert!(store.write_with_reserve(write).is_ok() && count_reserve_files() == file_count - 2);
    assert!(
        store.write_with_reserve(|| create_io_error(ErrorKind::StorageFull)).is_err()
            && count_reserve_files() == 0
    );
}

#[test]
fn a_successor_fences_its_predecessor() {
    let (_directory, store) = create_store();
    let mut journal_index = JournalIndex::read(&store).unwrap();
    let mut stale_writer = JournalWriter::new(&store, Generation::claim(&store, None).unwrap().unwrap());
    stale_writer.commit(vec![create_submission_record("a")], &mut journal_index).unwrap();
    assert!(Generation::claim(&store, None).unwrap().is_none());
    let second_generation = Generation::claim(&store, Some(1)).unwrap().unwrap();
    assert!(stale_writer.commit(vec![create_submission_record("late")], &mut journal_index).is_err());
    let third_generation = Generation::claim(&store, Some(2)).unwrap().unwrap();
    assert!(Generation::claim(&store, None).unwrap().is_none(), "a generation number is never claimed twice");
    assert!(!second_generation.is_current() && third_generation.is_current());
    assert!(
        stale_writer.commit(vec![create_submission_record("after stale claim")], &mut journal_index).is_err(),
        "a stale claim must not unfence a writer"
    );
    JournalWriter::new(&store, third_generation)
        .commit(vec![create_submission_record("b")], &mut journal_index)
        .unwrap();
    assert_eq!(list_sweep_ids(&store), ["a", "b"]);
}

#[test]
fn corrupt_blob_is_reported_as_missing() {
    let (_directory, store) = create_store();
    let digest = store.put_blob(b"weights").unwrap();
    assert_eq!(store.read_blob(digest).unwrap().unwrap(), b"weights");
    fs::write(store.get_blob_path(digest), b"weighte").unwrap();
    assert_eq!(store.read_blob(digest).unwrap(), None);
    assert!(!store.verify_blob(digest).unwrap() && !store.has_blob(digest));
}

#[test]
fn newer_format_version_is_rejected() {
    let (directory, _store) = create_store();
    fs::write(directory.path().join("format"), "2\n").unwrap();
    assert!(Store::open(directory.path()).err().unwrap().to_string().contains("upgrade mcctl"));
}
