//! Reads one HDF5 dataset as numbers or strings.

use anyhow::{Context, Result};
use hdf5_reader::error::Error;
use hdf5_reader::messages::datatype::StringSize;
use hdf5_reader::{Dataset, Datatype, VarLenKind};
use mcctl_formats::element::try_with_capacity;
use ndarray::ArrayD;

use super::attributes;
use super::decode::{decode_text, get_element_type};
use crate::interpret::arrays::source::{Value, VariableKind};
use crate::limits::check_value_count;

/// The suggested fix for a file whose storage layout the HDF5 library does not support.
pub const OLD_LAYOUT_HINT: &str = "if h5py or MATLAB opens the file, its legacy layout is unsupported by this \
    reader: rewrite it with `h5repack FILE new.h5`, or in MATLAB with `save -v7`";

/// The error message for an HDF5 file that cannot be decoded.
pub const CORRUPT_FILE_MESSAGE: &str = "the HDF5 file is truncated or corrupt; copy or save it again";

/// Classifies `dataset` by its datatype.
pub fn get_variable_kind(dataset: &Dataset) -> VariableKind {
    match dataset.dtype() {
        Datatype::String { .. } | Datatype::VarLen { kind: VarLenKind::String, .. } => VariableKind::Labels,
        datatype => get_element_type(datatype).map_or(VariableKind::Other, |_| VariableKind::Numbers),
    }
}

/// Returns the axis lengths of `dataset`.
pub fn get_shape(dataset: &Dataset) -> Vec<usize> {
    dataset.shape().iter().map(|&length| length as usize).collect()
}

/// Reads the raw data of `dataset`, after checking its size.
pub fn read_bytes(dataset: &Dataset) -> Result<Vec<u8>> {
    check_value_count(&get_shape(dataset))?;
    dataset.read_raw_bytes().map_err(convert_read_error)
}

fn convert_read_error(error: Error) -> anyhow::Error {
    anyhow::anyhow!(
        "{error}; if the file is not truncated, save it again with gzip compression or none; \
         {OLD_LAYOUT_HINT}"
    )
}

/// Reads the values of `dataset` in file order, applying its fill value, scale and offset attributes.
pub fn read_numbers(dataset: &Dataset) -> Result<Vec<f64>> {
    let element_type = get_element_type(dataset.dtype());
    let element_type =
        element_type.with_context(|| format!("`{}` does not contain real numbers", dataset.name()))?;
    let raw_bytes = read_bytes(dataset)?;
    let mut values = try_with_capacity(raw_bytes.len() / element_type.byte_count.max(1))?;
    element_type.decode_into(&raw_bytes, &mut values)?;
    attributes::apply_encoding(dataset, element_type, &mut values);
    Ok(values)
}

/// Returns the string length if `dataset` is a netCDF character matrix.
pub fn get_character_count(dataset: &Dataset) -> Option<usize> {
    let has_character_type = matches!(dataset.dtype(), Datatype::String { size: StringSize::Fixed(1), .. });
    let [_, width @ (1..)] = get_shape(dataset)[..] else { return None };
    (has_character_type && dataset.attribute("DIMENSION_LIST").is_ok()).then_some(width)
}

/// Reads `dataset` as strings or as a numeric array.
pub fn read_value(dataset: &Dataset) -> Result<Value> {
    check_value_count(&get_shape(dataset))?;
    Ok(match get_variable_kind(dataset) {
        VariableKind::Labels => Value::Strings(match get_character_count(dataset) {
            Some(width) => read_bytes(dataset)?.chunks(width).map(decode_text).collect(),
            None => dataset.read_strings().map_err(convert_read_error)?,
        }),
        _ => Value::Numbers(ArrayD::from_shape_vec(get_shape(dataset), read_numbers(dataset)?)?),
    })
}
