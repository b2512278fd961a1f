//! Writes MAT-files of version 5, which MATLAB, Octave and SciPy all read.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use mcctl_formats::element::count_elements;
use ndarray::ArrayViewD;

/// The format's limit of 2 GB per variable, minus space for the variable's header.
const MAX_VARIABLE_BYTES: usize = (1 << 31) - 1024;

/// An array to write, in any memory layout. An array with fewer than two axes is written as a row vector.
pub enum MatArray<'a> {
    F32(ArrayViewD<'a, f32>),
    F64(ArrayViewD<'a, f64>),
    U8(ArrayViewD<'a, u8>),
    I64(ArrayViewD<'a, i64>),
}

impl MatArray<'_> {
    /// Returns the shape, the element size in bytes, and the MAT-file class and data type codes.
    fn get_metadata(&self) -> (&[usize], usize, u32, u32) {
        match self {
            Self::F32(array) => (array.shape(), 4, 7, 7),
            Self::F64(array) => (array.shape(), 8, 6, 9),
            Self::U8(array) => (array.shape(), 1, 9, 2),
            Self::I64(array) => (array.shape(), 8, 14, 12),
        }
    }
}

/// Returns an error if the variable `name` would exceed the size limit of [`write_mat`].
/// Call it before computing a large array.
pub fn check_mat_size(name: &str, shape: &[usize], element_bytes: usize) -> Result<()> {
    let is_within_limit =
        count_elements(shape).is_some_and(|count| count <= MAX_VARIABLE_BYTES / element_bytes.max(1));
    ensure!(
        is_within_limit && shape.iter().all(|&length| length <= MAX_VARIABLE_BYTES),
        "`{name}` ({}) exceeds the limit of 2 GB for a .mat variable; export less data, or use .npy",
        shape.iter().join(" x ")
    );
    Ok(())
}

/// Writes `arrays` to `path` as uncompressed variables. Each name must be a valid MATLAB identifier.
pub fn write_mat(path: &Path, arrays: &[(&str, MatArray)]) -> Result<()> {
    for (name, array) in arrays {
        let has_valid_characters = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let is_valid_identifier =
            has_valid_characters && name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_alphabetic());
        ensure!(is_valid_identifier, "`{name}` is not a valid MATLAB variable name");
        let (shape, element_bytes, ..) = array.get_metadata();
        check_mat_size(name, shape, element_bytes)?;
    }
    let write_file = || {
        let mut writer = BufWriter::new(File::create(path)?);
        write!(writer, "{:116}\0\0\0\0\0\0\0\0\0\x01IM", "MATLAB 5.0 MAT-file, written by mcctl")?;
        arrays.iter().try_for_each(|(name, array)| write_variable(&mut writer, name, array))?;
        writer.flush()
    };
    write_file().with_context(|| format!("cannot write {}", path.display()))
}

fn write_variable(writer: &mut impl Write, name: &str, array: &MatArray) -> io::Result<()> {
    let (shape, element_bytes, class, data_type) = array.get_metadata();
    let byte_count = shape.iter().product::<usize>() * element_bytes;
    let padded_shape = std::iter::repeat_n(&1, 2usize.saturating_sub(shape.len())).chain(shape);
    let shape_bytes = padded_shape.flat_map(|&length| (length as u32).to_le_bytes()).collect_vec();
    let encode_tag = |data_type: u32, byte_count: usize| {
        [data_type.to_le_bytes(), (byte_count as u32).to_le_bytes()].concat()
    };
    let mut header = Vec::new();
    for (data_type, payload) in
        [(6, &u64::from(class).to_le_bytes()[..]), (5, &shape_bytes), (1, name.as_bytes())]
    {
        header.extend([&encode_tag(data_type, payload.len()), payload].concat());
        header.resize(header.len().next_multiple_of(8), 0);
    }
    header.extend(encode_tag(data_type, byte_count));
    writer.write_all(&[encode_tag(14, header.len() + byte_count.next_multiple_of(8)), header].concat())?;
    // MATLAB arrays are column-major.
    match array {
        MatArray::F32(array) => array.t().iter().try_for_each(|value| writer.write_all(&value.to_le_bytes())),
        MatArray::F64(array) => array.t().iter().try_for_each(|value| writer.write_all(&value.to_le_bytes())),
        MatArray::U8(array) => array.t().iter().try_for_each(|value| writer.write_all(&value.to_le_bytes())),
        MatArray::I64(array) => array.t().iter().try_for_each(|value| writer.write_all(&value.to_le_bytes())),
    }?;
    writer.write_all(&[0; 8][..byte_count.next_multiple_of(8) - byte_count])
}
