//! Tracks which columns of a table have been assigned a role, and reads columns as labels or times.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use mcctl_formats::table::{Table, is_missing};

use crate::interpret::covariates;
use crate::labels::{self, Labels, format_quoted_list};
use crate::names::{self, Role, infer_role};
use crate::options::{Flag, Options, Quantity};
use crate::recording::Recording;

/// A table during interpretation. The `take_*` methods mark the columns that they use as assigned.
pub struct TableColumns<'a> {
    pub table: &'a Table,
    /// The unit of each column. Empty if the file declares no units.
    units: &'a [String],
    pub row_count: usize,
    /// The indices of the columns that have no role yet.
    pub unassigned_columns: Vec<usize>,
    /// The partially built recording.
    pub recording: Recording,
}

impl<'a> TableColumns<'a> {
    /// Wraps `table` with every column unassigned.
    pub fn new(table: &'a Table, units: &'a [String]) -> Self {
        let unassigned_columns = (0..table.column_count()).collect();
        Self {
            table,
            units,
            row_count: table.row_count(),
            unassigned_columns,
            recording: Recording::default(),
        }
    }

    /// Appends `note` to the recording's notes.
    pub fn add_note(&mut self, note: impl Into<String>) {
        self.recording.notes.push(note.into());
    }

    /// Records that `flag` applied to this file.
    pub fn mark_flag_used(&mut self, flag: Flag) {
        self.recording.used_flags.push(flag);
    }

    fn get_unit(&self, column: usize) -> &str {
        self.units.get(column).map_or("", String::as_str)
    }

    /// Returns whether `column` contains rates, according to its name, its unit or a unit column such as `measure`.
    pub fn is_rate(&self, column: usize, options: &Options) -> bool {
        let is_unit_column = |candidate: &&usize| {
            ["unit", "units", "measure", "metric", "variable"].contains(&self.get_name(**candidate))
        };
        let is_declared_rate = names::is_rate(self.get_name(column))
            || names::is_rate(self.get_unit(column))
            || self
                .unassigned_columns
                .iter()
                .filter(is_unit_column)
                .any(|&candidate| names::is_rate(self.table.get_cell(0, candidate)));
        options.is_quantity(Quantity::Rates, is_declared_rate)
    }

    /// Reads a column of times in seconds. `clock_rate` overrides the rate that its name or unit implies.
    pub fn read_times_in_seconds(&self, column: usize, clock_rate: Option<f64>) -> Result<Vec<f64>> {
        let get_declared_clock_rate =
            || names::get_clock_rate(&format!("{} {}", self.get_name(column), self.get_unit(column)));
        let clock_rate = clock_rate.unwrap_or_else(get_declared_clock_rate);
        (0..self.row_count).map(|row| Ok(self.table.parse_number(row, column)? / clock_rate)).collect()
    }

    /// Finds an unassigned column that may contain times within a trial, preferring event-relative times.
    pub fn find_time_column(&self) -> Option<usize> {
        let get_priority = |&column: &usize| {
            let name = self.get_name(column).to_lowercase();
            (
                !["since", "from", "rel", "align"].iter().any(|keyword| name.contains(keyword)),
                !names::is_spike_time(&name),
            )
        };
        let columns =
            self.unassigned_columns.iter().copied().filter(|&column| names::is_time(self.get_name(column)));
        columns.filter(|&column| !self.is_text(column)).min_by_key(get_priority)
    }

    /// Reads `column` as labels without numeric normalization, so that unit ids 1.1 and 1.10 stay distinct.
    pub fn read_verbatim_labels(&self, column: usize) -> Labels {
        let cells = (0..self.row_count)
            .map(|row| Some(self.table.get_cell(row, column)).filter(|cell| !is_missing(cell)));
        Labels::new(&self.get_display_name(column), cells)
    }

    /// Reads the unassigned columns that can distinguish sessions or conditions.
    pub fn read_covariates(&self) -> Vec<Labels> {
        let columns = self.unassigned_columns.iter().filter(|&&column| {
            let is_index = self.get_name(column).is_empty() && self.get_role(column).is_some();
            !is_index && covariates::is_covariate(self.get_name(column))
        });
        columns.map(|&column| self.read_verbatim_labels(column)).collect()
    }

    /// Returns the unassigned columns that can be the stimulus even though they are not named as one.
    pub fn list_unrecognized_columns(&self) -> Vec<usize> {
        self.unassigned_columns
            .iter()
            .copied()
            .filter(|&column| names::may_be_stimulus(self.get_role(column)))
            .collect()
    }

    /// Returns the header name of `column`, which is empty if the table has no header.
    pub fn get_name(&self, column: usize) -> &str {
        self.table.header.as_ref().map_or("", |header| &header[column])
    }

    /// Returns the name of `column`, or else its 1-based position. Flags accept either.
    pub fn get_display_name(&self, column: usize) -> String {
        if self.get_name(column).is_empty() {
            (column + 1).to_string()
        } else {
            self.get_name(column).to_owned()
        }
    }

    /// Formats the display names of `columns` for a message.
    pub fn format_names(&self, columns: &[usize]) -> String {
        format_quoted_list(columns.iter().map(|&column| self.get_display_name(column)))
    }

    /// Formats the display names of all columns for a message.
    pub fn format_all_names(&self) -> String {
        format_quoted_list((0..self.table.column_count()).map(|column| self.get_display_name(column)))
    }

    /// Returns the role that the name of `column` implies.
    pub fn get_role(&self, column: usize) -> Option<Role> {
        // An unnamed first column is a pandas index or R's row names.
        let is_index = self.table.header.is_some() && column == 0 && self.get_name(0).is_empty();
        if is_index { Some(Role::Other) } else { infer_role(self.get_name(column)) }
    }

    /// Returns the unassigned columns that have `role`.
    pub fn list_columns_with_role(&self, role: Option<Role>) -> Vec<usize> {
        self.unassigned_columns.iter().copied().filter(|&column| self.get_role(column) == role).collect()
    }

    /// Marks `column` as assigned, and returns it.
    pub fn mark_assigned(&mut self, column: usize) -> usize {
        self.unassigned_columns.retain(|&candidate| candidate != column);
        column
    }

    /// Assigns the columns in `names`, the value of `flag`. Each is a name or a 1-based position.
    pub fn take_named_columns(&mut self, names: &[String], flag: Flag) -> Result<Vec<usize>> {
        let take_column = |name: &String| {
            let parse_position = || {
                name.parse::<usize>().ok()?.checked_sub(1).filter(|&index| index < self.table.column_count())
            };
            let column = self.table.find_column(name).or_else(parse_position);
            let column = column.with_context(|| {
                format!("{flag}: column `{name}` not found; the columns are {}", self.format_all_names())
            })?;
            self.mark_flag_used(flag);
            Ok(self.mark_assigned(column))
        };
        names.iter().map(take_column).collect()
    }

    /// Assigns the first unassigned column with one of `roles`, which are in priority order.
    pub fn take_first_column(&mut self, roles: &[Role]) -> Option<usize> {
        let column =
            roles.iter().find_map(|&role| self.list_columns_with_role(Some(role)).first().copied())?;
        Some(self.mark_assigned(column))
    }

    /// Returns whether most values in `column` are text. A minority of text cells are errors in a numeric column.
    pub fn is_text(&self, column: usize) -> bool {
        let values = (0..self.row_count).map(|row| self.table.parse_cell(row, column).unwrap_or(Some(0.0)));
        let text_minus_numeric_count: isize =
            values.map(|value| value.map_or(1, |value| -isize::from(!value.is_nan()))).sum();
        text_minus_numeric_count > 0
    }

    /// Reads `column` as normalized labels, in which `45` equals `45.0`.
    pub fn read_labels(&self, column: usize) -> Result<Labels> {
        let raw_labels =
            Labels::new("", (0..self.row_count).map(|row| Some(self.table.get_cell(row, column))));
        let mut normalized_labels = HashMap::new();
        for (row, code) in raw_labels.codes.iter().enumerate().unique_by(|&(_, code)| code) {
            normalized_labels.insert(
                code,
                labels::normalize_label(
                    self.table.get_cell(row, column),
                    self.table.parse_cell(row, column)?,
                ),
            );
        }
        let labels = Labels::new(
            &self.get_display_name(column),
            raw_labels.codes.iter().map(|code| normalized_labels[code].as_deref()),
        );
        // In a numeric column `blank` is a valid label, but a single `45 deg` or `#REF!` is a data entry error.
        let mut text_labels = labels.names.iter().filter(|name| !name.parse().is_ok_and(f64::is_finite));
        if let (Some(text_label), None, true) =
            (text_labels.next(), text_labels.next(), labels.names.len() > 1)
            && (text_label.contains(|c: char| c.is_numeric() || c == '#')
                || text_label.parse::<f64>().is_ok())
            && let Ok(row) =
                (0..self.row_count).filter(|&row| labels.get_name(row) == Some(text_label)).exactly_one()
        {
            bail!(
                "{}: `{text_label}` is not a number, unlike the other labels",
                self.table.format_location(row, column)
            );
        }
        Ok(labels)
    }

    /// Reads `columns` as labels joined row by row. Returns `None` if `columns` is empty.
    pub fn read_joined_labels(&self, columns: &[usize]) -> Result<Option<Labels>> {
        Ok(Labels::join_columns(columns.iter().map(|&column| self.read_labels(column)).try_collect()?))
    }

    /// Reads each row's stimulus: from `specified_columns`, or a column named as a stimulus, or else the only
    /// categorical text column in `unrecognized_columns`.
    pub fn take_stimulus_labels(
        &mut self,
        specified_columns: &[usize],
        unrecognized_columns: &[usize],
        options: &Options,
    ) -> Result<Labels> {
        let mut labels = self.read_joined_labels(specified_columns)?;
        if options.stimulus_column.is_empty() {
            let read_label_columns =
                |columns: &[usize]| columns.iter().map(|&column| self.read_labels(column)).try_collect();
            let (mut stimulus_candidates, mut unrecognized_candidates): (Vec<_>, Vec<_>) = (
                read_label_columns(&self.list_columns_with_role(Some(Role::Stimulus)))?,
                read_label_columns(unrecognized_columns)?,
            );
            let mut categorical_indices = unrecognized_candidates.iter().positions(Labels::is_categorical);
            if let (true, Some(index), None) =
                (stimulus_candidates.is_empty(), categorical_indices.next(), categorical_indices.next())
                && self.is_text(unrecognized_columns[index])
            {
                stimulus_candidates.push(unrecognized_candidates.remove(index));
            }
            labels = labels::select_stimulus_labels(
                stimulus_candidates,
                &unrecognized_candidates,
                "--stimulus-column",
                options,
            )?;
            if let Some(labels) = &labels {
                self.unassigned_columns = self
                    .unassigned_columns
                    .iter()
                    .copied()
                    .filter(|&column| self.get_display_name(column) != labels.source_name)
                    .collect();
            }
        }
        self.mark_flag_used(Flag::StimulusColumn);
        self.add_note(labels::format_stimulus_column_note(labels.as_ref()));
        let mut labels = labels.unwrap_or_else(|| Labels::constant(self.row_count));
        if self.table.header.is_none() {
            labels.source_name.clear();
        }
        Ok(labels.resolve_similar_labels(options)?.fill_missing_labels(options))
    }

    /// Returns each row's time in the session, from a column of start times or else from `trial_labels`.
    pub fn take_trial_times(&mut self, trial_labels: Option<&Labels>) -> Option<Vec<f64>> {
        let is_finite = |time: &f64| time.is_finite();
        for column in self.list_columns_with_role(Some(Role::Start)) {
            let times =
                (0..self.row_count).map(|row| self.table.parse_number(row, column).ok().filter(is_finite));
            if let Some(times) = times.collect::<Option<Vec<f64>>>()
                && !times.iter().all_equal()
            {
                self.add_note(format!(
                    "Trial start times are from column `{}`.",
                    self.get_display_name(column)
                ));
                self.mark_assigned(column);
                return Some(times);
            }
        }
        let trial_labels = trial_labels?;
        let trial_numbers: Option<Vec<f64>> =
            trial_labels.names.iter().map(|name| name.parse().ok().filter(is_finite)).collect();
        let get_time =
            |code: u32| trial_numbers.as_ref().map_or(code.into(), |numbers| numbers[code as usize]);
        trial_labels.codes.iter().map(|code| code.map(get_time)).collect()
    }

    /// Returns the partial recording, with a note that lists the unassigned columns.
    pub fn into_recording(mut self, neuron_names: Vec<String>) -> Recording {
        if !self.unassigned_columns.is_empty() {
            self.add_note(format!("Unused columns: {}.", self.format_names(&self.unassigned_columns)));
        }
        Recording { neuron_names, ..self.recording }
    }
}
