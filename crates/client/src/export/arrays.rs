//! Writes arrays incrementally, as .npy files or as the variables of a .mat file.

use std::fs::File;
use std::io::BufWriter;

use itertools::Itertools;
use mcctl_recordings::{MatArray, check_mat_size, write_mat};
use mcctl_store::OutputDirectory;
use ndarray::{ArrayViewD, IxDyn};
use npyz::{NpyWriter, WriterBuilder};

use super::options::ArrayFormat;
use crate::error::{Error, Result};

/// Writes one array, whose values are appended in row-major order.
pub enum ArrayWriter<T: npyz::AutoSerialize> {
    Npy(Box<NpyWriter<T, BufWriter<File>>>),
    /// Buffers all values, because MATLAB's layout is column-major.
    Mat {
        name: String,
        shape: Vec<usize>,
        values: Vec<T>,
    },
}

impl<T: npyz::AutoSerialize + Copy> ArrayWriter<T> {
    pub fn new(
        output_directory: &mut OutputDirectory,
        format: ArrayFormat,
        name: &str,
        shape: &[usize],
    ) -> Result<Self> {
        if format == ArrayFormat::Mat {
            check_mat_size(name, shape, size_of::<T>()).map_err(Error::InvalidOutput)?;
            return Ok(Self::Mat { name: name.into(), shape: shape.to_vec(), values: Vec::new() });
        }
        let file = File::create(output_directory.stage_file(&format!("{name}.npy"))?)?;
        let shape = shape.iter().map(|&length| length as u64).collect_vec();
        let options = npyz::WriteOptions::new().default_dtype().shape(&shape);
        Ok(Self::Npy(Box::new(options.writer(BufWriter::new(file)).begin_nd()?)))
    }

    pub fn from_values(
        output_directory: &mut OutputDirectory,
        format: ArrayFormat,
        name: &str,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> Result<Self> {
        let mut writer = Self::new(output_directory, format, name, shape)?;
        writer.extend(values).map(|()| writer)
    }

    pub fn extend(&mut self, new_values: impl IntoIterator<Item = T>) -> Result<()> {
        match self {
            Self::Npy(writer) => writer.extend(new_values)?,
            Self::Mat { values, .. } => values.extend(new_values),
        }
        Ok(())
    }

    /// Returns the buffered values as a named MATLAB variable, or `None` for a .npy file.
    pub fn as_mat_variable<'a>(
        &'a self,
        constructor: fn(ArrayViewD<'a, T>) -> MatArray<'a>,
    ) -> Option<(&'a str, MatArray<'a>)> {
        let Self::Mat { name, shape, values } = self else { return None };
        Some((name, constructor(ArrayViewD::from_shape(IxDyn(shape), values).ok()?)))
    }

    pub fn finish(self) -> Result<()> {
        match self {
            Self::Npy(writer) => Ok(writer.finish()?),
            Self::Mat { .. } => Ok(()),
        }
    }
}

/// Writes a .mat file, unless `variables` is empty.
pub fn write_mat_variables<'a>(
    output_directory: &mut OutputDirectory,
    file_name: &str,
    variables: impl Iterator<Item = (&'a str, MatArray<'a>)>,
) -> Result<()> {
    let variables = variables.collect_vec();
    if !variables.is_empty() {
        write_mat(&output_directory.stage_file(file_name)?, &variables)?;
    }
    Ok(())
}
