//! One module per input file format.
//!
//! To add a format, add its signature to [`Format::detect`] and a module that decodes the file into an
//! [`ArraySource`](crate::interpret::arrays::source::ArraySource) or a [`Table`](mcctl_formats::table::Table).
//! Pass that to [`arrays::read_recordings`] or [`read_table`](crate::interpret::tables::read_table).

mod csv;
mod format;
mod hdf5;
mod matlab;
mod numpy;
mod parquet;
pub mod positions;

use std::path::Path;

use anyhow::Result;
use mcctl_formats::numpy::NumpyFile;

use self::format::Format;
use self::matlab::v5;
use crate::interpret::arrays;
use crate::options::Options;
use crate::recording::Recording;

/// Detects the format of `path`, and reads its recordings: one, or one per `--by` group.
pub fn read_file(path: &Path, options: &Options) -> Result<Vec<Recording>> {
    match Format::detect(path)? {
        Format::Numpy => arrays::read_recordings(&mut NumpyFile::open(path)?, options),
        Format::Hdf5 { is_matlab } => hdf5::read_recordings(path, is_matlab, options),
        Format::Mat5 => v5::read_recordings(path, options),
        Format::Parquet => parquet::read_recordings(path, options),
        Format::Text => csv::read_recordings(path, options),
    }
}
