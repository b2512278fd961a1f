//! Validates tensors, and passes their pointers to an [`Accelerator`]'s kernels.

use std::ffi::c_void;
use std::marker::PhantomData;

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::accelerator::{Accelerator, Kernel, KernelLaunch};

/// Each thread processes several rows, to amortize its index arithmetic and parameter loads.
pub(super) const ROWS_PER_THREAD: usize = 8;

pub(super) type Pointer = *mut c_void;

/// Launches kernels on one GPU.
#[derive(Clone, Copy)]
pub struct KernelLauncher {
    pub device: Device,
    /// The element type of the feature maps.
    pub kind: Kind,
    pub accelerator: &'static dyn Accelerator,
}

/// The grid dimensions of one launch.
pub(super) struct LaunchExtent {
    pub(super) width: usize,
    /// The number of images or trials.
    pub(super) row_count: usize,
    /// The number of threads that divide the rows at each index below `width`.
    pub(super) row_stride: usize,
}

impl LaunchExtent {
    pub(super) fn new(width: usize, row_count: usize) -> Self {
        Self { width, row_count, row_stride: row_count.div_ceil(ROWS_PER_THREAD) }
    }
}

impl KernelLauncher {
    pub(super) fn allocate_feature_map(self, shape: [usize; 4]) -> Result<Tensor> {
        Ok(Tensor::f_empty(shape.map(|size| size as i64), (self.kind, self.device))?)
    }

    /// Returns the data pointer of `tensor`, after validating its device, element type, size and contiguity.
    pub(super) fn get_pointer(self, tensor: &Tensor, kind: Kind, value_count: usize) -> Result<Pointer> {
        let has_expected_metadata =
            (tensor.device(), tensor.f_kind()?, tensor.numel()) == (self.device, kind, value_count);
        ensure!(
            has_expected_metadata && tensor.is_contiguous(),
            "invalid kernel argument: expected {value_count} contiguous {kind:?} values on {:?}, \
             got a {:?} tensor of shape {:?} on {:?}",
            self.device,
            tensor.f_kind()?,
            tensor.size(),
            tensor.device()
        );
        Ok(tensor.data_ptr())
    }

    /// Also validates alignment: kernels use 16-byte accesses if the channel count is a multiple of 8.
    pub(super) fn get_feature_map_pointer(self, feature_map: &Tensor, shape: [usize; 4]) -> Result<Pointer> {
        let pointer = self.get_pointer(feature_map, self.kind, shape.iter().product())?;
        ensure!(
            !shape[3].is_multiple_of(8) || is_aligned(pointer),
            "invalid kernel argument: the feature map of shape {shape:?} is not 16-byte aligned"
        );
        Ok(pointer)
    }

    pub(super) fn launch_kernel<T>(
        self,
        kernel: Kernel,
        arguments: &T,
        LaunchExtent { width, row_count, row_stride }: LaunchExtent,
    ) -> Result<()> {
        self.accelerator.launch_kernel(KernelLaunch {
            kernel,
            arguments: std::ptr::from_ref(arguments).cast(),
            width: width.try_into()?,
            row_count,
            row_stride: row_stride.min(u16::MAX.into()) as u32,
            lifetime: PhantomData,
        })
    }
}

pub(super) fn is_aligned(pointer: Pointer) -> bool {
    pointer.addr().is_multiple_of(16)
}

pub(super) fn get_shape(feature_map: &Tensor) -> Result<[usize; 4]> {
    Ok(<[i64; 4]>::from(feature_map.size4()?).map(|size| size as usize))
}
