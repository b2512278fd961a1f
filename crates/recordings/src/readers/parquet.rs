//! Reads Parquet tables, as written by pandas, polars and R.

use std::fmt::{self, Display, Formatter};
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use mcctl_formats::table::Table;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use crate::interpret::tables;
use crate::names::{Role, infer_role, is_spike_time};
use crate::options::Options;
use crate::recording::Recording;

const CORRUPT_FILE_MESSAGE: &str = "the Parquet file is truncated, corrupt or in an unsupported encoding; \
    save it again with `to_parquet`'s defaults, or as CSV";

/// Decodes the file, and interprets it as a table.
pub fn read_recordings(path: &Path, options: &Options) -> Result<Vec<Recording>> {
    // The Parquet library panics on some types and on some corrupt files.
    let table =
        std::panic::catch_unwind(|| read_table(path, options)).ok().context(CORRUPT_FILE_MESSAGE)??;
    tables::read_table(&table, &[], options)
}

fn read_table(path: &Path, options: &Options) -> Result<Table> {
    let reader = SerializedFileReader::new(File::open(path)?).context(CORRUPT_FILE_MESSAGE)?;
    let fields = reader.metadata().file_metadata().schema().get_fields();
    let column_names = fields.iter().map(|field| field.name().to_owned()).collect_vec();
    // pandas stores an unnamed index under this name.
    let data_columns =
        column_names.iter().positions(|name| !name.starts_with("__index_level_")).collect_vec();
    let spike_column = data_columns.iter().copied().find(|&column| is_spike_time(&column_names[column]));
    let is_response = |&column: &usize| {
        matches!(infer_role(&column_names[column]), Some(Role::Count | Role::Response))
            && !options.ignore_column.contains(&column_names[column])
    };
    let response_columns = data_columns.iter().copied().filter(is_response).collect_vec();
    let mut table =
        Table::with_header(data_columns.iter().map(|&column| column_names[column].clone()).collect());
    for row in reader.get_row_iter(None).context(CORRUPT_FILE_MESSAGE)? {
        let row = row.context(CORRUPT_FILE_MESSAGE)?;
        let cells = row.get_column_iter().map(|(_, cell)| cell).collect_vec();
        if let Some(&column) =
            response_columns.iter().find(|&&column| matches!(cells[column], Field::ListInternal(_)))
        {
            bail!(
                "column `{}` contains lists; use one column or row per neuron, as with `explode`",
                column_names[column]
            );
        }
        // A list of spike times is expanded to one row per spike, or to one row with no time if it is empty.
        let spike_times = match spike_column.map(|column| cells[column]) {
            Some(Field::ListInternal(list)) if !list.elements().is_empty() => list.elements(),
            Some(Field::ListInternal(_)) | None => &[Field::Null],
            Some(time) => std::slice::from_ref(time),
        };
        for spike_time in spike_times {
            table.push_row(data_columns.iter().map(|&column| {
                FieldDisplay(if Some(column) == spike_column { spike_time } else { cells[column] })
            }))?;
        }
    }
    Ok(table)
}

/// Formats a field like a CSV cell.
struct FieldDisplay<'a>(&'a Field);

impl Display for FieldDisplay<'_> {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        match self.0 {
            Field::Null => Ok(()),
            Field::Float(value) => f64::from(*value).fmt(formatter),
            Field::Double(value) => value.fmt(formatter),
            Field::Str(text) => text.trim().fmt(formatter),
            Field::Bytes(bytes) => String::from_utf8_lossy(bytes.data()).fmt(formatter),
            field => field.fmt(formatter),
        }
    }
}
