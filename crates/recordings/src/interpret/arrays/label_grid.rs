//! Broadcasts a variable of labels over the axes that it describes.

use anyhow::{Result, bail};
use itertools::Itertools;

use super::source::{ArraySource, Value, Variable, is_vector};
use crate::labels::Labels;

/// The stimulus axes or the trial axis of an array, and their flattening order.
#[derive(Clone)]
pub struct LabelGrid {
    pub shape: Vec<usize>,
    /// The name of each axis. Empty if the file declares no dimension names.
    pub dimension_names: Vec<String>,
    /// True for MATLAB cell arrays.
    pub is_column_major: bool,
}

/// Returns the stride of each axis, in elements.
fn compute_strides(shape: &[usize], is_column_major: bool) -> Vec<usize> {
    let compute_stride = |axis| {
        if is_column_major { shape[..axis].iter().product() } else { shape[axis + 1..].iter().product() }
    };
    (0..shape.len()).map(compute_stride).collect()
}

impl LabelGrid {
    /// Creates a one-dimensional grid.
    pub fn from_length(length: usize) -> Self {
        Self { shape: vec![length], dimension_names: Vec::new(), is_column_major: false }
    }

    /// Returns the product of the axis lengths.
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Returns each element's index along `axis`.
    pub fn list_indices(&self, axis: usize) -> Vec<usize> {
        let stride = compute_strides(&self.shape, self.is_column_major)[axis];
        (0..self.element_count()).map(|element| element / stride % self.shape[axis]).collect()
    }

    /// Returns each element's offset in an array of the same shape with the specified memory order.
    fn list_offsets(&self, is_column_major: bool) -> Vec<usize> {
        let mut offsets = vec![0; self.element_count()];
        for (axis, stride) in compute_strides(&self.shape, is_column_major).into_iter().enumerate() {
            offsets
                .iter_mut()
                .zip(self.list_indices(axis))
                .for_each(|(offset, index)| *offset += index * stride);
        }
        offsets
    }

    /// Loads one label per element from `variable`, which has one label per element or per index of one axis.
    /// `preferred_axis` breaks ties between axes of equal length.
    pub fn load_labels(
        &self,
        source: &mut dyn ArraySource,
        variable: &Variable,
        preferred_axis: Option<usize>,
    ) -> Result<Labels> {
        let (is_matlab, value) = (source.is_matlab(), source.load_variable(&variable.name)?);
        let squeeze_shape =
            |shape: &[usize]| shape.iter().copied().filter(|&length| length != 1).collect_vec();
        let is_same_shape = squeeze_shape(&variable.shape) == squeeze_shape(&self.shape);
        let file_order_value = match value {
            Value::Numbers(array) if is_matlab => Value::Numbers(array.reversed_axes()),
            value => value,
        };
        // The labels are now in file order, which is column-major in MATLAB.
        let labels = file_order_value.into_labels(variable.base_name());
        let (label_count, name) = (labels.codes.len(), &variable.name);
        if label_count == self.element_count()
            && (is_same_shape || is_vector(&variable.shape) || is_vector(&self.shape))
        {
            return Ok(labels.select_rows(&self.list_offsets(is_matlab)));
        }
        let matching_axes = self
            .shape
            .iter()
            .positions(|&axis_length| axis_length == label_count && is_vector(&variable.shape))
            .collect_vec();
        let declared_axis =
            self.dimension_names.iter().position(|dimension| variable.dimension_names.contains(dimension));
        match (
            declared_axis.or(preferred_axis).filter(|axis| matching_axes.contains(axis)),
            &matching_axes[..],
        ) {
            (Some(axis), _) | (None, &[axis]) => Ok(labels.select_rows(&self.list_indices(axis))),
            _ => bail!(
                "`{name}` has {} labels for {} stimuli or trials; check --axes",
                variable.shape.iter().join(" x "),
                self.shape.iter().join(" x ")
            ),
        }
    }
}
