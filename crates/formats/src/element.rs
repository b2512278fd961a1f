//! The element types of binary arrays, and their conversion to `f64`.

use anyhow::{Context, Result, bail};
use half::f16;

/// The category of an array's elements, regardless of their size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ElementKind {
    Bool,
    Signed,
    Unsigned,
    Float,
    Text,
    /// Complex numbers, dates, records and pickled objects.
    Other,
}

/// The binary encoding of one array element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ElementType {
    pub kind: ElementKind,
    /// The size of one element, in bytes.
    pub byte_count: usize,
    pub is_big_endian: bool,
}

impl ElementType {
    /// Returns whether the type is a boolean, an integer or a float.
    pub fn is_number(self) -> bool {
        self.is_integer() || self.kind == ElementKind::Float
    }

    /// Returns whether the type is a boolean or an integer.
    pub fn is_integer(self) -> bool {
        matches!(self.kind, ElementKind::Bool | ElementKind::Signed | ElementKind::Unsigned)
    }

    /// Returns whether the type is an unsigned 8-bit integer.
    pub fn is_u8(self) -> bool {
        self.kind == ElementKind::Unsigned && self.byte_count == 1
    }

    /// Decodes the elements in `raw` as `f64`, and appends them to `output`.
    pub fn decode_into(self, raw: &[u8], output: &mut Vec<f64>) -> Result<()> {
        macro_rules! decode_as {
            ($stored:ty, $convert:expr) => {{
                let elements = raw.as_chunks().0.iter().copied();
                match self.is_big_endian {
                    true => output.extend(elements.map(<$stored>::from_be_bytes).map($convert)),
                    false => output.extend(elements.map(<$stored>::from_le_bytes).map($convert)),
                }
            }};
        }
        match (self.kind, self.byte_count) {
            (ElementKind::Bool | ElementKind::Unsigned, 1) => decode_as!(u8, f64::from),
            (ElementKind::Unsigned, 2) => decode_as!(u16, f64::from),
            (ElementKind::Unsigned, 4) => decode_as!(u32, f64::from),
            (ElementKind::Unsigned, 8) => decode_as!(u64, |value| value as f64),
            (ElementKind::Signed, 1) => decode_as!(i8, f64::from),
            (ElementKind::Signed, 2) => decode_as!(i16, f64::from),
            (ElementKind::Signed, 4) => decode_as!(i32, f64::from),
            (ElementKind::Signed, 8) => decode_as!(i64, |value| value as f64),
            (ElementKind::Float, 2) => decode_as!(f16, f64::from),
            (ElementKind::Float, 4) => decode_as!(f32, f64::from),
            (ElementKind::Float, 8) => decode_as!(f64, f64::from),
            (_, byte_count) => {
                bail!("unsupported element size of {byte_count} bytes; save the array as 64-bit floats")
            }
        }
        Ok(())
    }
}

/// Returns the element count of an array of `shape`, or `None` if its nonzero lengths multiply to over `isize::MAX`.
pub fn count_elements(shape: &[usize]) -> Option<usize> {
    let product = shape.iter().try_fold(1usize, |product, &length| product.checked_mul(length.max(1)))?;
    (product <= isize::MAX as usize).then(|| shape.iter().product())
}

/// Like `Vec::with_capacity`, but returns an error if the allocation fails.
pub fn try_with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(capacity)
        .ok()
        .with_context(|| format!("cannot allocate memory for {capacity} values"))?;
    Ok(values)
}
