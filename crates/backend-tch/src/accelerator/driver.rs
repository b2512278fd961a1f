//! Lists the GPUs that the CUDA driver exposes, and checks that the torch wheel supports them.
#![expect(unsafe_code)]

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::result::{self as cuda, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

/// The minimum compute capability and CUDA version that the torch wheel supports.
const MIN_COMPUTE_CAPABILITY: (i32, i32) = (7, 5);
const MIN_CUDA_MAJOR_VERSION: i32 = 13;

/// A visible GPU, before it is opened.
pub struct GpuProperties {
    pub ordinal: i32,
    pub device: sys::CUdevice,
    pub name: String,
    pub compute_capability: (i32, i32),
}

/// Converts a CUDA driver status into an error message.
pub fn check_cuda<T>(result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|DriverError(status)| match status {
        CUresult::CUDA_ERROR_NO_DEVICE => {
            anyhow!(
                "the NVIDIA driver reports no GPU; request one for the job, and check CUDA_VISIBLE_DEVICES"
            )
        }
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => anyhow!("the GPU is out of memory"),
        _ => anyhow!("an NVIDIA driver call failed with {status:?}; run `nvidia-smi` for details"),
    })
}

/// Initializes the driver, and returns the GPUs that `CUDA_VISIBLE_DEVICES` allows.
pub fn list_visible_gpus() -> Result<Vec<GpuProperties>> {
    // SAFETY: the call only tries to load libcuda. Without that library, other cudarc calls panic.
    let has_driver = unsafe { sys::is_culib_present() };
    ensure!(
        has_driver,
        "this machine has no NVIDIA driver (libcuda.so.1); use a GPU node, \
         or set `cluster.device` to \"cpu\""
    );
    check_cuda(cuda::init())?;
    let get_properties = |ordinal| {
        let device = check_cuda(cuda::device::get(ordinal))?;
        // SAFETY: the driver returned `device`.
        let read_attribute =
            |attribute| check_cuda(unsafe { cuda::device::get_attribute(device, attribute) });
        let compute_capability = (
            read_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            read_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        Ok(GpuProperties {
            ordinal,
            device,
            name: check_cuda(cuda::device::get_name(device))?,
            compute_capability,
        })
    };
    (0..check_cuda(cuda::device::get_count())?).map(get_properties).collect()
}

impl GpuProperties {
    /// Fails if the compute capability or the driver version is too old for the torch wheel.
    pub fn check_support(&self) -> Result<()> {
        let Self { name, compute_capability: (major, minor), .. } = self;
        ensure!(
            self.compute_capability >= MIN_COMPUTE_CAPABILITY,
            "the {name} has compute capability {major}.{minor}, and torch 2.11 needs 7.5; request a newer GPU"
        );
        let mut version = 0;
        // SAFETY: the call writes one integer to `version`.
        check_cuda(unsafe { sys::cuDriverGetVersion(&mut version) }.result())?;
        ensure!(
            version / 1000 >= MIN_CUDA_MAJOR_VERSION,
            "the {name}'s driver is for CUDA {}.{}, and torch 2.11 needs {MIN_CUDA_MAJOR_VERSION}.0; request a node with driver 580 or later",
            version / 1000,
            version % 1000 / 10
        );
        Ok(())
    }
}
