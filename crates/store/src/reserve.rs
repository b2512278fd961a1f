//! Reserved disk space, so that `cancel` and `gc` can write their records on a full disk.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::Result;

use crate::{Generation, Store, is_storage_full};

/// The reserve is split into files, so that a write frees only what it needs, and so that it also reserves inodes.
const RESERVE_FILE_COUNT: usize = 16;
const RESERVE_FILE_BYTES: u64 = 64 << 10;

impl Store {
    /// Creates the missing reserve files, stopping at the first failed write.
    pub fn fill_reserve(&self) {
        _ = fs::create_dir(self.get_reserve_directory());
        for path in self.list_reserve_paths().filter(|path| !path.exists()) {
            // Random bytes, because a compressing file system allocates nothing for zeros.
            let mut contents = blake3::Hasher::new().finalize_xof().take(RESERVE_FILE_BYTES);
            if File::create_new(&path).and_then(|mut file| io::copy(&mut contents, &mut file)).is_err() {
                _ = fs::remove_file(path);
                return;
            }
        }
    }

    /// Calls `write`. While it fails because storage is full, removes one reclaimable file and retries.
    pub fn write_with_reserve<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match write() {
                Err(error) if is_storage_full(&error) && self.remove_reclaimable_file() => {}
                result => return result,
            }
        }
    }

    /// Removes a reserve file or, if none remains, a file that is recreated on demand. Returns whether it did.
    fn remove_reclaimable_file(&self) -> bool {
        let generation = Generation::find_latest(self).ok().flatten();
        let scratch_paths = generation.iter().flat_map(Generation::list_scratch_files);
        // Once the generation is released, no process or job runs the staged binaries.
        let is_released = generation.as_ref().is_some_and(Generation::is_released);
        self.list_reserve_paths().chain(scratch_paths).any(|path| fs::remove_file(path).is_ok())
            || is_released
                && self.list_binary_copies().into_iter().any(|path| fs::remove_dir_all(path).is_ok())
    }

    fn list_reserve_paths(&self) -> impl Iterator<Item = PathBuf> {
        (0..RESERVE_FILE_COUNT).map(|index| self.get_reserve_directory().join(format!("reserve-{index}")))
    }
}

impl Generation {
    /// Records a clean shutdown, so that the next writer need not wait or search for workers.
    /// It uses the reserve, so it succeeds on a full disk.
    pub fn release(&self) -> Result<()> {
        self.store.write_with_reserve(|| Ok(self.write_owner(true)?))
    }
}
