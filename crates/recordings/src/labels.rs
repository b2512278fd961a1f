//! Columns of labels: normalization, sort order, and selection of the stimulus column.

use std::borrow::Cow;
use std::cmp::{Ordering, Reverse};
use std::collections::HashMap;
use std::fmt::Display;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::table::is_missing;
use unicode_normalization::UnicodeNormalization;

use crate::options::{Options, SimilarLabels};

/// The text of a missing label.
pub const MISSING_LABEL: &str = "NaN";

/// A dictionary-encoded column of labels.
#[derive(Clone)]
pub struct Labels {
    /// The name of the column or variable. Empty if there is none.
    pub source_name: String,
    /// The distinct labels, sorted.
    pub names: Vec<String>,
    /// For each row, an index into `names`, or `None` if the label is missing.
    pub codes: Vec<Option<u32>>,
}

/// Formats `value` so that the label is the same whether the file stored it as an integer, `f32` or `f64`.
pub fn format_number_label(value: f64) -> Option<String> {
    let is_f32 = value.fract() != 0.0 && f64::from(value as f32) == value;
    (!value.is_nan()).then(|| if is_f32 { (value as f32).to_string() } else { (value + 0.0).to_string() })
}

/// Returns the normalized label of `cell`, or `None` if it is missing. `value` is the cell parsed as a number.
pub fn normalize_label(cell: &str, value: Option<f64>) -> Option<String> {
    // `none` and `null` are missing-value tokens, but often name the blank stimulus.
    let is_blank_name = ["none", "null"].iter().any(|token| cell.eq_ignore_ascii_case(token));
    match value {
        _ if is_missing(cell) && !is_blank_name => None,
        // A longer id would lose precision as an `f64`.
        Some(value) if value.abs() < 1e15 => format_number_label(value),
        _ => Some(cell.to_owned()),
    }
}

/// Returns the normalized label of `text`, or `None` if it is missing.
pub fn parse_label(text: &str) -> Option<String> {
    normalize_label(text.trim(), text.trim().parse().ok())
}

/// Orders labels: numbers by value, then text in natural order, in which `n2` precedes `n10`.
pub fn compare_labels(a: &str, b: &str) -> Ordering {
    fn split_digit_runs(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
    }
    match (a.parse::<f64>(), b.parse::<f64>()) {
        (Ok(a_value), Ok(b_value)) => a_value.total_cmp(&b_value).then(a.cmp(b)),
        (Ok(_), Err(_)) => Ordering::Less,
        (Err(_), Ok(_)) => Ordering::Greater,
        (Err(_), Err(_)) => split_digit_runs(a).cmp(split_digit_runs(b)),
    }
}

/// Lowercases `label`, applies NFKC normalization and strips trailing periods.
fn casefold_label(label: &str) -> String {
    label.trim_end_matches('.').nfkc().flat_map(char::to_lowercase).collect()
}

/// Formats the first 20 `items` in backticks, followed by the number omitted.
pub fn format_quoted_list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let leading_items = items.by_ref().take(20).map(|item| format!("`{item}`")).join(", ");
    match items.count() {
        0 => leading_items,
        omitted_count => format!("{leading_items} and {omitted_count} more"),
    }
}

impl Labels {
    /// Encodes `values`, one per row.
    pub fn new<'a>(
        source_name: &str,
        values: impl IntoIterator<Item = Option<impl Into<Cow<'a, str>>>>,
    ) -> Self {
        let mut codes_by_name: HashMap<Cow<str>, u32> = HashMap::new();
        let mut intern_label = |value: Cow<'a, str>| {
            let next_code = codes_by_name.len() as u32;
            // Canonically equivalent Unicode strings must get the same code.
            let value = if value.is_ascii() { value } else { value.nfc().collect::<String>().into() };
            *codes_by_name.entry(value).or_insert(next_code)
        };
        let mut codes =
            values.into_iter().map(|value| value.map(|value| intern_label(value.into()))).collect_vec();
        let mut ranks = vec![0; codes_by_name.len()];
        let sorted_entries =
            codes_by_name.into_iter().sorted_by(|(a, _), (b, _)| compare_labels(a, b)).zip(0..);
        let names = sorted_entries.map(|((name, code), rank)| {
            ranks[code as usize] = rank;
            name.into_owned()
        });
        let names = names.collect();
        codes.iter_mut().flatten().for_each(|code| *code = ranks[*code as usize]);
        Self { source_name: source_name.to_owned(), names, codes }
    }

    /// Applies `--similar-labels`. Without the flag, similar labels of comparable frequency are distinct, and a
    /// label that is at most half as frequent as a similar one is an error, since it may be a typo.
    pub fn resolve_similar_labels(self, options: &Options) -> Result<Self> {
        if options.similar_labels == Some(SimilarLabels::Distinct) {
            return Ok(self);
        }
        let mut row_counts = vec![0; self.names.len()];
        self.codes.iter().flatten().for_each(|&code| row_counts[code as usize] += 1);
        let codes_by_frequency = (0..self.names.len()).sorted_by_key(|&code| Reverse(row_counts[code]));
        let (mut canonical_codes, mut merged_codes) = (HashMap::new(), Vec::from_iter(0..self.names.len()));
        for code in codes_by_frequency {
            let canonical_code = *canonical_codes.entry(casefold_label(&self.names[code])).or_insert(code);
            ensure!(
                options.similar_labels.is_some() || 2 * row_counts[code] > row_counts[canonical_code],
                "labels `{}` ({} rows) and `{}` ({} rows) differ only in letter case or form; pass \
                 `--similar-labels distinct` or `--similar-labels merge`",
                self.names[canonical_code],
                row_counts[canonical_code],
                self.names[code],
                row_counts[code]
            );
            merged_codes[code] = canonical_code;
        }
        if options.similar_labels.is_none() {
            return Ok(self);
        }
        let names =
            self.codes.iter().map(|code| code.map(|code| self.names[merged_codes[code as usize]].as_str()));
        Ok(Self::new(&self.source_name, names))
    }

    /// Returns the labels of `rows`, in that order, without unused names.
    pub fn select_rows(&self, rows: &[usize]) -> Self {
        let mut ranks = vec![None; self.names.len()];
        rows.iter().filter_map(|&row| self.codes[row]).for_each(|code| ranks[code as usize] = Some(0));
        let mut names = Vec::new();
        for (rank, name) in ranks.iter_mut().zip(&self.names).filter(|(rank, _)| rank.is_some()) {
            *rank = Some(names.len() as u32);
            names.push(name.clone());
        }
        let codes = rows.iter().map(|&row| ranks[self.codes[row]? as usize]).collect();
        Self { source_name: self.source_name.clone(), names, codes }
    }

    /// Returns the row indices of each label, in the order of `names`.
    pub fn group_rows(&self) -> Vec<Vec<usize>> {
        let mut rows_by_label = vec![Vec::new(); self.names.len()];
        for (row, code) in self.codes.iter().enumerate() {
            rows_by_label
                .get_mut(code.map_or(usize::MAX, |code| code as usize))
                .into_iter()
                .for_each(|label_rows| label_rows.push(row));
        }
        rows_by_label
    }

    /// Creates a column of `row_count` rows that all have the label `0`.
    pub fn constant(row_count: usize) -> Self {
        Self { source_name: String::new(), names: vec!["0".to_owned()], codes: vec![Some(0); row_count] }
    }

    /// Returns the label of `row`, or `None` if it is missing.
    pub fn get_name(&self, row: usize) -> Option<&str> {
        self.codes[row].map(|code| self.names[code as usize].as_str())
    }

    /// Returns `source_name`, or `None` if it is empty.
    pub fn get_source_name(&self) -> Option<String> {
        Some(self.source_name.clone()).filter(|source_name| !source_name.is_empty())
    }

    /// Joins `columns` row by row, as in `45/0.5` or `NaN/0.5`. A row that is missing in all of them stays missing.
    pub fn join_columns(columns: Vec<Self>) -> Option<Self> {
        let join_column_pair = |a: Self, (joined_count, b): (usize, Self)| {
            let iter_pairs = || a.codes.iter().zip(&b.codes).enumerate();
            let present_pairs = iter_pairs().filter(|(_, (a, b))| a.is_some() || b.is_some());
            let distinct_pairs =
                present_pairs.unique_by(|&(_, pair)| pair).sorted_by_key(|&(_, pair)| pair).collect_vec();
            let missing_prefix = vec![MISSING_LABEL; joined_count].join("/");
            let format_name = |row| {
                [a.get_name(row).unwrap_or(&missing_prefix), b.get_name(row).unwrap_or(MISSING_LABEL)]
                    .join("/")
            };
            let find_code = |pair| {
                distinct_pairs.binary_search_by_key(&pair, |&(_, pair)| pair).ok().map(|index| index as u32)
            };
            Self {
                source_name: format!("{}/{}", a.source_name, b.source_name),
                names: distinct_pairs.iter().map(|&(row, _)| format_name(row)).collect(),
                codes: iter_pairs().map(|(_, pair)| find_code(pair)).collect(),
            }
        };
        let mut columns = columns.into_iter();
        let first_column = columns.next()?;
        Some((1..).zip(columns).fold(first_column, join_column_pair))
    }

    /// Assigns the label [`MISSING_LABEL`], sorted last, to unlabeled rows if `options.keep_unlabeled` is set.
    pub fn fill_missing_labels(mut self, options: &Options) -> Self {
        if options.keep_unlabeled && self.codes.contains(&None) {
            let missing_code = self.names.len() as u32;
            self.codes.iter_mut().for_each(|code| *code = code.or(Some(missing_code)));
            self.names.push(MISSING_LABEL.to_owned());
        }
        self
    }

    /// Returns whether there are at least two labels, with at least two rows per label on average.
    pub fn is_categorical(&self) -> bool {
        self.names.len() > 1 && self.names.len() * 2 <= self.codes.len()
    }

    /// Returns whether `other` is a function of `self`: rows with equal labels in `self` have equal labels in `other`.
    pub fn determines(&self, other: &Self) -> bool {
        self.codes.iter().zip(&other.codes).unique().map(|pair| pair.0).all_unique()
    }
}

/// Selects the stimulus labels from `stimulus_columns`, which are named as stimuli. Returns an error that
/// recommends `flag` if they are ambiguous, or if only one of `unrecognized_columns` could be the stimulus.
pub fn select_stimulus_labels(
    stimulus_columns: Vec<Labels>,
    unrecognized_columns: &[Labels],
    flag: &str,
    options: &Options,
) -> Result<Option<Labels>> {
    let (varying_columns, constant_columns): (Vec<_>, Vec<_>) =
        stimulus_columns.into_iter().partition(|labels| labels.names.len() > 1);
    let candidates = match varying_columns.iter().any(Labels::is_categorical) {
        true => varying_columns.iter().filter(|labels| labels.names.len() < labels.codes.len()).collect_vec(),
        false => varying_columns.iter().collect(),
    };
    if let Some(most_specific_column) =
        candidates.iter().find(|labels| candidates.iter().all(|candidate| labels.determines(candidate)))
    {
        return Ok(Some((*most_specific_column).clone()));
    }
    let candidates = candidates
        .into_iter()
        .chain(unrecognized_columns.iter().filter(|labels| labels.is_categorical()))
        .collect_vec();
    if candidates.is_empty() {
        // Prefer a constant column whose missing rows are the blank stimulus.
        let (complete_columns, partial_columns): (Vec<_>, Vec<_>) =
            constant_columns.into_iter().partition(|labels| !labels.codes.contains(&None));
        let partial_columns =
            partial_columns.into_iter().filter(|labels| options.keep_unlabeled && !labels.names.is_empty());
        return Ok(partial_columns.chain(complete_columns).next());
    }
    bail!(
        "the stimulus could be {}; select with {flag} NAME (NAME,NAME for their combinations), or `{flag} \
         none` for one stimulus, and split by a column with --by NAME",
        format_quoted_list(candidates.iter().map(|labels| &labels.source_name))
    )
}

/// Formats the note that states which table column, if any, `stimulus_labels` are from.
pub fn format_stimulus_column_note(stimulus_labels: Option<&Labels>) -> String {
    match stimulus_labels {
        Some(stimulus_labels) => format!("The stimulus column is `{}`.", stimulus_labels.source_name),
        None => {
            "There is no stimulus column, so all trials have one stimulus (see --stimulus-column).".into()
        }
    }
}
