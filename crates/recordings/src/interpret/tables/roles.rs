//! The roles assigned to a table's columns.

use anyhow::{Error, anyhow};

use super::columns::TableColumns;

/// The column indices that flags or column names assign to each role.
pub struct ColumnRoles {
    pub stimuli: Vec<usize>,
    pub trials: Vec<usize>,
    pub neurons: Vec<usize>,
    pub response: Option<usize>,
    /// The time bins of a raster, in order.
    pub bins: Vec<usize>,
}

impl ColumnRoles {
    /// Builds the error for two `rows` that contain the same response.
    pub fn build_duplicate_error(
        &self,
        columns: &TableColumns,
        rows: [usize; 2],
        response_description: &str,
    ) -> Error {
        let [first_line, second_line] = rows.map(|row| columns.table.get_line_number(row));
        let time_hint = columns.find_time_column().map_or(String::new(), |column| {
            format!(
                "if rows are spikes or time bins at `{}`, count them with --window START:END; otherwise ",
                columns.get_display_name(column)
            )
        });
        let neuron_hint = if self.neurons.is_empty() {
            " (or --neuron-column, if each row belongs to one neuron)"
        } else {
            ""
        };
        anyhow!(
            "lines {first_line} and {second_line} are both {response_description}; {time_hint}remove one, \
             split the table with --by COLUMN, or specify every column that distinguishes them, as in \
             `--trial-column block,trial`{neuron_hint}"
        )
    }
}
