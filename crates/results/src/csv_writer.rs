//! Serializes tables as CSV.

use std::fmt::{Display, Write};
use std::ops::Range;

use rayon::prelude::*;
use serde_json::Value;

use crate::column::{Column, ColumnValues};
use crate::error::TableError;
use crate::table::Table;

/// The number of rows that one rayon task formats.
const ROWS_PER_CHUNK: usize = 4096;

impl Table {
    /// Serializes the table with a header row. A missing value is an empty field, and a float has the fewest digits
    /// that parse to the same value. Text that a spreadsheet would evaluate as a formula is prefixed with `'`.
    pub fn to_csv(&self) -> Result<Vec<u8>, TableError> {
        let chunk_count = self.row_count().div_ceil(ROWS_PER_CHUNK).max(1);
        let chunks = (0..chunk_count).into_par_iter().map(|chunk_index| {
            let start_row_index = chunk_index * ROWS_PER_CHUNK;
            serialize_rows(
                self.columns(),
                start_row_index..self.row_count().min(start_row_index + ROWS_PER_CHUNK),
            )
        });
        Ok(chunks.collect::<csv::Result<Vec<_>>>()?.concat())
    }
}

/// Includes the header if `row_indices` starts at 0.
fn serialize_rows(columns: &[Column], row_indices: Range<usize>) -> csv::Result<Vec<u8>> {
    let (mut writer, mut buffer) = (csv::Writer::from_writer(Vec::new()), String::new());
    let mut write_record = |format_field: &dyn Fn(&Column, &mut String)| {
        for column in columns {
            buffer.clear();
            format_field(column, &mut buffer);
            writer.write_field(&buffer)?;
        }
        writer.write_record(None::<&[u8]>)
    };
    if row_indices.start == 0 {
        write_record(&|column, buffer| format_text(column.name(), buffer))?;
    }
    for row_index in row_indices {
        write_record(&|column, buffer| format_cell(column, row_index, buffer))?;
    }
    writer.into_inner().map_err(|error| error.into_error().into())
}

fn format_cell(column: &Column, row_index: usize, buffer: &mut String) {
    match column.values() {
        ColumnValues::Boolean(values) => format_value(values[row_index], buffer),
        ColumnValues::Integer(values) => format_value(values[row_index], buffer),
        ColumnValues::Float(values) => match column.find_integer_cell(row_index) {
            Some(integer) => format_value(Some(integer), buffer),
            // JSON notation, so that a number is identical in the tables and in `summary.json`.
            None => format_value(values[row_index].map(Value::from), buffer),
        },
        ColumnValues::Text(values) => format_text(values[row_index].as_deref().unwrap_or_default(), buffer),
    }
}

fn format_value(value: Option<impl Display>, buffer: &mut String) {
    if let Some(value) = value {
        _ = write!(buffer, "{value}");
    }
}

fn format_text(text: &str, buffer: &mut String) {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err();
    buffer.extend(is_formula.then_some('\''));
    buffer.push_str(text);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::column::ColumnType::{Boolean, Float, Integer, Text};
    use crate::schema::Schema;

    fn format_csv(table: &Table) -> String {
        String::from_utf8(table.to_csv().unwrap()).unwrap()
    }

    #[test]
    fn number_notation_is_preserved_and_formulas_are_escaped() {
        let schema =
            Schema::default().with_columns([("=a", Boolean), ("b", Integer), ("c", Float), ("d", Text)]);
        let rows = [
            json!([true, -3, 0, "=1+1"]),
            json!([null, null, 1.0, -0.5]),
            json!([false, 0, 1e-7, [4, 8]]),
            json!([null, null, null, null]),
        ];
        let table =
            Table::from_rows("test", &schema, rows.map(|row| row.as_array().unwrap().clone())).unwrap();
        assert_eq!(
            format_csv(&table),
            "'=a,b,c,d\ntrue,-3,0,'=1+1\n,,1.0,-0.5\nfalse,0,1e-7,\"[4,8]\"\n,,,\n"
        );
        assert_eq!(format_csv(&Table::from_rows("test", &schema, []).unwrap()), "'=a,b,c,d\n");
    }

    #[test]
    fn row_order_is_preserved_across_partitions_and_chunks() {
        let schema = Schema::default().with_columns([("rate", Float), ("index", Integer)]);
        let (rates, indices) = ([json!(0.5), json!(0)], 0..ROWS_PER_CHUNK + 1);
        let partitions = rates.iter().map(|rate| {
            let rows = indices.clone().map(|index| vec![json!(index)]);
            Table::from_prefixed_rows("test", &schema, std::slice::from_ref(rate), rows).unwrap()
        });
        let table = Table::from_partitions("test", &schema, partitions.collect());
        let lines =
            rates.iter().flat_map(|rate| indices.clone().map(move |index| format!("{rate},{index}\n")));
        assert!(format_csv(&table) == format!("rate,index\n{}", String::from_iter(lines)));
    }
}
