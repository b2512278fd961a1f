//! Reads neural recordings from NumPy, MATLAB, HDF5, NWB, Parquet and CSV files.
//! See `docs/recording-files.md` for the user documentation.
//!
//! - `readers` has one module per file format. A reader decodes only what the file declares: named arrays, a
//!   table, or NWB spike times and time series.
//! - `interpret` converts that data into responses by stimulus, trial and neuron, or returns an error if the
//!   data is ambiguous. It does not depend on `readers`.
//! - `writers` has one module per export format.

mod interpret;
mod labels;
mod limits;
mod names;
mod options;
mod readers;
mod recording;
mod writers;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use crate::interpret::{finalize, trials};
use crate::options::Flag;
use crate::readers::positions;

pub use labels::compare_labels;
pub use limits::{MAX_NEURON_COUNT, MAX_STIMULUS_COUNT, MAX_VALUE_COUNT};
pub use options::{Axis, EmptyResponse, Options, Quantity, SimilarLabels};
pub use recording::{Recording, Stimulus};
pub use writers::mat::{MatArray, check_mat_size, write_mat};

/// Reads several files with the same options. Each specified flag must apply to at least one of the files.
pub struct Reader {
    options: Options,
    unused_flags: Vec<Flag>,
    remaining_file_count: usize,
}

impl Reader {
    /// Creates a reader for `file_count` files. The last [`Self::read`] fails if a flag applied to none of them.
    pub fn new(options: Options, file_count: usize) -> Self {
        Self { unused_flags: options.list_specified_flags(), options, remaining_file_count: file_count }
    }

    /// Reads the next file, detecting its format from its content.
    /// Returns one recording, or one per group if `--by` is specified.
    pub fn read(&mut self, path: &Path) -> Result<Vec<Recording>> {
        let mut recordings =
            self.read_responses(path).with_context(|| format!("cannot read {}", path.display()))?;
        if let Some(positions_path) = &self.options.positions {
            for recording in &mut recordings {
                let positions = positions::read_positions(positions_path, &recording.neuron_names);
                recording.positions =
                    Some(positions.with_context(|| format!("cannot read {}", positions_path.display()))?);
                recording.notes.push(format!("Positions are from {}.", positions_path.display()));
            }
        }
        Ok(recordings)
    }

    fn read_responses(&mut self, path: &Path) -> Result<Vec<Recording>> {
        let options = &self.options;
        let mut recordings = readers::read_file(path, options)?;
        for recording in &mut recordings {
            let result = finalize::finalize_recording(recording, options);
            trials::with_group_context(result, recording.group.as_deref())?;
            let unused_flags = options
                .list_specified_flags()
                .into_iter()
                .filter(|flag| !recording.used_flags.contains(flag));
            recording.notes.extend(unused_flags.map(|flag| format!("{flag} does not apply to this file.")));
            self.unused_flags.retain(|flag| !recording.used_flags.contains(flag));
        }
        self.remaining_file_count = self.remaining_file_count.saturating_sub(1);
        let format_unused_flag =
            |flag: &Flag| format!("{flag} does not apply: it requires {}", flag.describe_requirement());
        ensure!(
            self.remaining_file_count > 0 || self.unused_flags.is_empty(),
            "{}. {}",
            self.unused_flags.iter().map(format_unused_flag).join("; "),
            recordings.first().and_then(|recording| recording.notes.first()).map_or("", String::as_str)
        );
        Ok(recordings)
    }
}

/// Reads the file at `path` as a single recording. Returns an error if `--by` yields several.
pub fn read_recording(path: &Path, options: &Options) -> Result<Recording> {
    match Reader::new(options.clone(), 1).read(path)?.into_iter().exactly_one() {
        Ok(recording) => Ok(recording),
        Err(recordings) => bail!(
            "--by splits {} into several recordings, but this command accepts one; set --by to one of {}",
            path.display(),
            labels::format_quoted_list(recordings.filter_map(|recording| recording.group))
        ),
    }
}
