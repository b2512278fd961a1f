//! Reads tables stored in HDF5: pandas' `fixed` and `table` formats, and compound datasets.

use anyhow::{Context, Result, bail, ensure};
use hdf5_reader::group::Group;
use hdf5_reader::{Dataset, Datatype, Hdf5File};
use itertools::Itertools;
use mcctl_formats::table::{Table, normalize_name};

use super::attributes::Attributes;
use super::dataset::{
    CORRUPT_FILE_MESSAGE, get_shape, get_variable_kind, read_bytes, read_numbers, read_value,
};
use super::decode::{decode_numbers, decode_text, get_element_type};
use crate::interpret::arrays::source::{Column, Variable, VariableKind, find_variable};
use crate::interpret::tables;
use crate::labels::format_quoted_list;
use crate::options::{Flag, Options};
use crate::recording::Recording;

/// Python's `None`, pickled.
const PICKLED_NONE: &str = "N.";
const CONVERSION_HINT: &str = "save the frame with `to_parquet`, `to_csv` or `to_hdf(..., \
    format=\"table\")`";

/// Each column's name and cells.
type Columns = Vec<(String, Column)>;

/// Reads the table that `--variable` names, or else the file's only table. Returns `None` if there is none.
pub fn read_recordings(
    file: &Hdf5File,
    variables: &[Variable],
    options: &Options,
) -> Result<Option<Vec<Recording>>> {
    let get_parent_path = |path: &str| path.rsplit_once('/').map(|(parent, _)| parent.to_owned());
    let is_frame =
        |path: &String| file.group(path).is_ok_and(|group| group.get_text("pandas_type").is_some());
    let parent_paths = variables.iter().filter_map(|variable| get_parent_path(&variable.name)).unique();
    let frame_paths = parent_paths.filter(|path| !path.contains("/meta/")).filter(is_frame).collect_vec();
    let is_compound_dataset = |variable: &&Variable| {
        let is_compound = |dataset: Dataset| matches!(dataset.dtype(), Datatype::Compound { .. });
        variable.kind == VariableKind::Other
            && variable.shape.len() == 1
            && file.dataset(&variable.name).is_ok_and(is_compound)
    };
    let frame = match (&options.variable[..], &frame_paths[..]) {
        ([], [frame]) => Some(frame),
        ([], [_, _, ..]) => {
            bail!(
                "the file contains several pandas frames; select one of {} with --variable",
                format_quoted_list(&frame_paths)
            )
        }
        ([name], _) => {
            let parent = find_variable(variables, name).and_then(|variable| get_parent_path(&variable.name));
            frame_paths
                .iter()
                .find(|&frame| frame == name.trim_matches('/') || Some(frame) == parent.as_ref())
        }
        _ => None,
    };
    let records = match (&options.variable[..], variables) {
        ([name], _) => find_variable(variables, name),
        ([], [variable]) => Some(variable),
        _ => None,
    };
    let columns = match (frame, records.filter(is_compound_dataset)) {
        (Some(frame), _) => {
            read_frame(file, frame, options).with_context(|| format!("in the pandas frame `{frame}`"))?
        }
        (None, Some(records)) => read_records(&file.dataset(&records.name)?)?,
        (None, None) => return Ok(None),
    };
    let mut table = Table::with_header(columns.iter().map(|(name, _)| name.clone()).collect());
    for row in 0..columns.iter().map(|(_, column)| column.len()).max().unwrap_or(0) {
        table.push_row(columns.iter().map(|(_, column)| column.get(row)))?;
    }
    let mut recordings = tables::read_table(&table, &[], options)?;
    recordings.iter_mut().for_each(|recording| recording.used_flags.push(Flag::Variable));
    Ok(Some(recordings))
}

fn read_frame(file: &Hdf5File, path: &str, options: &Options) -> Result<Columns> {
    let group = file.group(path)?;
    match group.get_text("pandas_type").as_deref() {
        Some("frame") => read_fixed_frame(&group, options),
        Some("series") => {
            let name =
                group.get_text("name").filter(|name| name != PICKLED_NONE).unwrap_or_else(|| "value".into());
            let mut columns = read_index(&group, "index")?;
            columns.push((name, read_value(&group.dataset("values")?)?.into_column()));
            Ok(columns.into_iter().filter(|(name, _)| !name.is_empty()).collect())
        }
        Some("frame_table" | "series_table") => read_table_frame(file, path),
        _ => bail!("unsupported type of pandas object; {CONVERSION_HINT}"),
    }
}

/// Reads each level of a row or column index. An unnamed level has an empty name.
fn read_index(group: &Group, prefix: &str) -> Result<Columns> {
    let read_level = |path: &str| {
        let dataset = group.dataset(path)?;
        ensure!(
            get_variable_kind(&dataset) != VariableKind::Other,
            "`{path}` mixes strings and numbers, which pandas pickles; {CONVERSION_HINT}"
        );
        let name = dataset.get_text("name").filter(|name| name != PICKLED_NONE).unwrap_or_default();
        Ok((name, read_value(&dataset)?.into_column()))
    };
    let Some(level_count) = group.get_number(&format!("{prefix}_nlevels")) else {
        return Ok(vec![read_level(prefix)?]);
    };
    let decode_level = |level| {
        let (name, values) = read_level(&format!("{prefix}_level{level}"))?;
        Ok((
            name,
            decode_categorical(&read_numbers(&group.dataset(&format!("{prefix}_label{level}"))?)?, &values),
        ))
    };
    (0..level_count as usize).map(decode_level).collect()
}

/// Maps `codes` to `values`. The code -1 is a missing value.
fn decode_categorical(codes: &[f64], values: &Column) -> Column {
    let get_text =
        |&code: &f64| if code < 0.0 { String::new() } else { values.get(code as usize).to_string() };
    Column::Strings(codes.iter().map(get_text).collect())
}

/// Converts booleans to text, as in a CSV file, so that they are not interpreted as neurons.
fn build_column(values: Vec<f64>, datatype: &Datatype) -> Column {
    match datatype {
        Datatype::Bitfield { .. } | Datatype::Enum { .. } => {
            Column::Strings(values.iter().map(|&value| (value != 0.0).to_string()).collect())
        }
        _ => Column::Numbers(values),
    }
}

fn read_fixed_frame(group: &Group, options: &Options) -> Result<Columns> {
    let read_index_labels = |prefix: &str| {
        let levels = read_index(group, prefix)?;
        let join_levels = |index| {
            levels
                .iter()
                .map(|(_, level)| level.get(index).to_string())
                .filter(|part| !part.is_empty())
                .join("_")
        };
        anyhow::Ok((0..levels.first().map_or(0, |(_, level)| level.len())).map(join_levels).collect_vec())
    };
    let mut columns = Columns::new();
    for block in 0..group.get_number("nblocks").context(CORRUPT_FILE_MESSAGE)? as usize {
        let (names, dataset) = (
            read_index_labels(&format!("block{block}_items"))?,
            group.dataset(&format!("block{block}_values"))?,
        );
        if get_variable_kind(&dataset) != VariableKind::Numbers {
            let is_ignored = |name: &String| {
                options
                    .ignore_column
                    .iter()
                    .any(|ignored_name| normalize_name(ignored_name) == normalize_name(name))
            };
            ensure!(
                names.iter().all(is_ignored),
                "pandas pickled the strings in {}, which is unsafe to load; {CONVERSION_HINT}",
                format_quoted_list(&names)
            );
            columns.extend(names.into_iter().map(|name| (name, Column::Strings(Vec::new()))));
            continue;
        }
        ensure!(get_shape(&dataset).last() == Some(&names.len()) || names.len() == 1, CORRUPT_FILE_MESSAGE);
        let (values, width) = (read_numbers(&dataset)?, names.len());
        let select_column = |index: usize| {
            build_column(values.iter().copied().skip(index).step_by(width).collect(), dataset.dtype())
        };
        columns.extend(names.into_iter().enumerate().map(|(index, name)| (name, select_column(index))));
    }
    let column_order =
        read_index_labels("axis0")?.into_iter().zip(0..).collect::<std::collections::HashMap<_, usize>>();
    columns.sort_by_key(|(name, _)| column_order.get(name).copied());
    let index = read_index(group, "axis1")?.into_iter().filter(|(name, _)| !name.is_empty());
    Ok(index.chain(columns).collect())
}

/// Parses a list of names pickled with the text protocol 0, such as `(lp0\nVstim\np1\naI7\na.`.
fn parse_pickled_names(pickle: &str) -> Vec<String> {
    let parse_line = |line: &str| match line.trim_start_matches(['(', 'l', 'a']).split_at_checked(1)? {
        ("V" | "I" | "F", name) => Some(name.to_owned()),
        _ => None,
    };
    pickle.lines().filter_map(parse_line).collect()
}

fn read_table_frame(file: &Hdf5File, path: &str) -> Result<Columns> {
    let dataset = file.dataset(&format!("{path}/table"))?;
    let pickled_info = file.group(path)?.get_text("info").unwrap_or_default();
    let index_name = pickled_info
        .split_once("Vindex_name\n")
        .and_then(|(_, suffix)| parse_pickled_names(suffix).into_iter().next());
    let mut columns = Columns::new();
    for (field, field_columns) in &read_records(&dataset)?.into_iter().chunk_by(|(field, _)| field.clone()) {
        let mut field_columns = field_columns.map(|(_, column)| column).collect_vec();
        if field == "index" {
            columns.extend(index_name.clone().zip(field_columns.pop()));
            continue;
        }
        let names = parse_pickled_names(&dataset.get_text(&format!("{field}_kind")).unwrap_or_default());
        ensure!(
            names.len() == field_columns.len(),
            "the column names are not plain strings; save the frame with `to_parquet`"
        );
        if dataset.get_text(&format!("{field}_meta")).as_deref() == Some("category") {
            let (_, categories) = read_records(&file.dataset(&format!("{path}/meta/{field}/meta/table"))?)?
                .pop()
                .context(CORRUPT_FILE_MESSAGE)?;
            for column in &mut field_columns {
                if let Column::Numbers(codes) = column {
                    *column = decode_categorical(codes, &categories);
                }
            }
        }
        columns.extend(names.into_iter().zip(field_columns));
    }
    Ok(columns)
}

/// Reads one column per field of a compound dataset. An array field yields several columns with the same name.
fn read_records(dataset: &Dataset) -> Result<Columns> {
    let Datatype::Compound { size: record_bytes @ 1.., fields } = dataset.dtype() else {
        bail!(CORRUPT_FILE_MESSAGE)
    };
    let (raw_bytes, mut columns) = (read_bytes(dataset)?, Columns::new());
    for field in fields {
        let (datatype, element_count) = match &field.datatype {
            Datatype::Array { base, dims } => {
                (&**base, dims.iter().fold(1, |count: u64, &length| count.saturating_mul(length)))
            }
            datatype => (datatype, 1),
        };
        let (width, is_text) = match (datatype, get_element_type(datatype)) {
            (_, Some(element_type)) => (element_type.byte_count, false),
            (Datatype::String { size: hdf5_reader::messages::datatype::StringSize::Fixed(width), .. }, _) => {
                (*width as usize, true)
            }
            _ => bail!(
                "field `{}` is neither numeric nor a fixed-length string; save the table as Parquet or CSV",
                field.name
            ),
        };
        let start = field.byte_offset as usize;
        ensure!(
            width > 0
                && (element_count as usize).saturating_mul(width).saturating_add(start)
                    <= *record_bytes as usize,
            CORRUPT_FILE_MESSAGE
        );
        for offset in (start..).step_by(width).take(element_count as usize) {
            let cells =
                raw_bytes.chunks_exact(*record_bytes as usize).map(|record| &record[offset..offset + width]);
            let column = match is_text {
                true => Column::Strings(cells.map(decode_text).collect()),
                false => {
                    build_column(decode_numbers(datatype, &cells.flatten().copied().collect_vec()), datatype)
                }
            };
            columns.push((field.name.clone(), column));
        }
    }
    Ok(columns)
}
