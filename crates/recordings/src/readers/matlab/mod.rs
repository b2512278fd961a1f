//! Decoding that is common to MATLAB versions 5 to 7 and the HDF5-based version 7.3.

pub mod v5;

use anyhow::{Context, Result};
use itertools::Itertools;
use mcctl_formats::element::try_with_capacity;
use ndarray::{Array2, ShapeBuilder};

use crate::interpret::arrays::source::Value;
use crate::limits::check_value_count;

/// The error message for a variable that is a MATLAB object.
pub const UNSUPPORTED_OBJECT_MESSAGE: &str = "the variable is a MATLAB object, such as a table, string or \
    categorical, which only MATLAB reads; convert it with `table2array` or `cellstr`, or save it with \
    `writetable`";

/// Decodes a column-major matrix of character codes into one string per row.
pub fn decode_char_matrix(codes: &[f64], row_count: usize) -> Vec<String> {
    let decode_row = |row| {
        codes.iter().skip(row).step_by(row_count).filter_map(|&code| char::from_u32(code as u32)).collect()
    };
    (0..row_count.min(codes.len())).map(decode_row).collect()
}

/// Converts a matrix in compressed sparse column format to a dense array.
pub fn densify_sparse_matrix(
    row_count: usize,
    row_indices: &[f64],
    column_offsets: &[f64],
    values: &[f64],
) -> Result<Value> {
    let shape = (row_count, column_offsets.len().saturating_sub(1));
    check_value_count(&[shape.0, shape.1])?;
    let mut zeros = try_with_capacity(shape.0 * shape.1)?;
    zeros.resize(shape.0 * shape.1, 0.0);
    let mut dense_matrix = Array2::from_shape_vec(shape.f(), zeros)?;
    for (column, (&start, &end)) in column_offsets.iter().tuple_windows().enumerate() {
        for index in start as usize..end as usize {
            let element =
                row_indices.get(index).and_then(|&row| dense_matrix.get_mut((row as usize, column)));
            let (element, value) = element.zip(values.get(index)).context("the sparse matrix is corrupt")?;
            *element = *value;
        }
    }
    Ok(Value::Numbers(dense_matrix.into_dyn()))
}
