//! Reads HDF5 files, including netCDF 4, MATLAB 7.3, pandas and NWB files.

mod attributes;
mod dataset;
mod decode;
mod nwb;
mod pandas;
mod tree;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hdf5_reader::{FilterRegistry, Hdf5File, OpenOptions};

use self::dataset::{CORRUPT_FILE_MESSAGE, OLD_LAYOUT_HINT};
use self::decode::decompress_lzf;
use self::tree::DatasetTree;
use crate::interpret::arrays;
use crate::interpret::arrays::source::ArraySource;
use crate::limits::MAX_VALUE_COUNT;
use crate::options::Options;
use crate::recording::Recording;

/// Returns whether `prefix` has the HDF5 signature, which may follow a user block, as in MATLAB files.
pub fn is_hdf5(prefix: &[u8]) -> bool {
    [0, 512, 1024, 2048, 4096]
        .iter()
        .any(|&offset| prefix.get(offset..offset + 8) == Some(b"\x89HDF\r\n\x1a\n"))
}

/// Reads the file as NWB, as a pandas frame or as named arrays, depending on its content.
pub fn read_recordings(path: &Path, is_matlab: bool, options: &Options) -> Result<Vec<Recording>> {
    // The HDF5 library can panic on a corrupt file.
    std::panic::catch_unwind(|| read_hdf5_file(path, is_matlab, options))
        .ok()
        .context(CORRUPT_FILE_MESSAGE)?
}

fn read_hdf5_file(path: &Path, is_matlab: bool, options: &Options) -> Result<Vec<Recording>> {
    let mut filters = FilterRegistry::new();
    filters.register(32000, Box::new(|filter, data, _| decompress_lzf(data, filter.client_data.get(2))));
    let open_options = OpenOptions::default().with_filter_registry(filters).with_chunk_cache_bytes(0);
    let open_options = open_options.with_max_chunk_bytes(usize::MAX).with_max_read_bytes(8 * MAX_VALUE_COUNT);
    let file = Hdf5File::open_with_options(path, open_options).context(CORRUPT_FILE_MESSAGE)?;
    ensure!(file.superblock().eof_address <= fs::metadata(path)?.len(), CORRUPT_FILE_MESSAGE);
    let root = file.root_group().context(CORRUPT_FILE_MESSAGE)?;
    let is_nwb = root.attribute("nwb_version").is_ok() || file.dataset("units/spike_times_index").is_ok();
    if is_nwb && let Some(recordings) = nwb::read_recordings(&file, options)? {
        return Ok(recordings);
    }
    let mut tree = DatasetTree::from_root(&root, is_matlab)
        .with_context(|| format!("{CORRUPT_FILE_MESSAGE}; {OLD_LAYOUT_HINT}"))?;
    if !is_matlab && let Some(recordings) = pandas::read_recordings(&file, &tree.list_variables(), options)? {
        return Ok(recordings);
    }
    arrays::read_recordings(&mut tree, options)
}
