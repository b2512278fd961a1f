//! Helpers for slicing tensors and copying them to the host.

use std::cell::Cell;
use std::ops::{Deref, Range};

use anyhow::Result;
use mcctl_model::Parameter;
use ndarray::Array3;
use tch::{Device, Kind, Tensor};

/// A tensor that is never modified, and so can be shared between threads.
pub struct ImmutableTensor(Tensor);

#[expect(unsafe_code)]
// SAFETY: libtorch allows any number of threads to read a tensor, and its reference counts are
// atomic. This type exposes only shared references, and tch's in-place methods need mutable ones.
unsafe impl Sync for ImmutableTensor {}

impl From<Tensor> for ImmutableTensor {
    fn from(tensor: Tensor) -> Self {
        Self(tensor)
    }
}

impl Deref for ImmutableTensor {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

/// Limits libtorch to one intra-op thread for the calling thread, because batch norm's rounding depends on
/// the thread count.
pub fn disable_intraop_threads() {
    thread_local!(static IS_SET: Cell<bool> = const { Cell::new(false) });
    if !IS_SET.replace(true) {
        tch::set_num_threads(1);
    }
}

/// Converts a shape to libtorch's signed sizes.
pub fn to_torch_shape(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

/// Returns a view of `range` along `dimension`.
pub fn slice_dimension(tensor: &Tensor, dimension: i64, range: Range<usize>) -> Result<Tensor> {
    Ok(tensor.f_narrow(dimension, range.start as i64, range.len() as i64)?)
}

/// Returns a view of the given rows and columns of an `[image, row, column, channel]` tensor.
pub fn crop_feature_map(feature_map: &Tensor, [rows, columns]: &[Range<usize>; 2]) -> Result<Tensor> {
    slice_dimension(&slice_dimension(feature_map, 1, rows.clone())?, 2, columns.clone())
}

/// Returns the view of the flat `buffer` that contains `parameter`.
pub fn view_parameter(buffer: &Tensor, parameter: &Parameter) -> Result<Tensor> {
    Ok(slice_dimension(buffer, 0, parameter.range.clone())?
        .f_view(to_torch_shape(&parameter.shape).as_slice())?)
}

/// Applies an operation that expects `[image, channel, row, column]`.
pub fn apply_channels_first(
    feature_map: &Tensor,
    operation: impl FnOnce(Tensor) -> Result<Tensor, tch::TchError>,
) -> Result<Tensor> {
    Ok(operation(feature_map.f_permute([0, 3, 1, 2])?)?.f_permute([0, 2, 3, 1])?)
}

/// Copies `tensor` to the host as f32, in row-major order.
pub fn download_tensor(tensor: &Tensor) -> Result<Vec<f32>> {
    #[cfg(feature = "testing")]
    crate::testing::record_download();
    let mut values = vec![0.0f32; tensor.numel()];
    #[expect(unsafe_code)]
    // SAFETY: the view has the vector's length, and is not used after the copy.
    let view = unsafe {
        Tensor::f_from_blob(
            values.as_mut_ptr().cast(),
            &[values.len() as i64],
            &[1],
            Kind::Float,
            Device::Cpu,
        )?
    };
    view.f_view(tensor.size().as_slice())?.f_copy_(&tensor.f_to_kind(Kind::Float)?)?;
    Ok(values)
}

/// Concatenates `[row, unit]` chunks, and downloads them as `[stimulus, trial, unit]`.
pub fn download_trials(chunks: &[Tensor], stimulus_count: usize, trial_count: usize) -> Result<Array3<f32>> {
    let values = download_tensor(&Tensor::f_cat(chunks, 0)?)?;
    Ok(Array3::from_shape_vec(
        (stimulus_count, trial_count, values.len() / (stimulus_count * trial_count)),
        values,
    )?)
}

/// Splits `0..length` into consecutive ranges of at most `max_chunk_size`.
pub fn split_into_chunks(length: usize, max_chunk_size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(max_chunk_size).map(move |start| start..length.min(start + max_chunk_size))
}
