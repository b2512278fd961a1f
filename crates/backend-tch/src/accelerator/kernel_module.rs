//! Loads the compiled kernels into the CUDA driver, and launches them.
#![expect(unsafe_code)]

use std::ffi::CStr;

use anyhow::{Context, Result};
use cudarc::driver::result as cuda;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::sys::{CUfunction, CUstream};

use super::driver::check_cuda;
use super::interface::{Kernel, KernelLaunch};

/// The compute capability of the H100 and H200.
pub const HOPPER_COMPUTE_CAPABILITY: (i32, i32) = (9, 0);

/// A cubin or PTX image. The driver requires word alignment.
#[repr(C, align(8))]
struct KernelImage<Bytes: ?Sized>(Bytes);

static SM_80: &KernelImage<[u8]> = &KernelImage(*include_bytes!(concat!(env!("OUT_DIR"), "/sm_80")));
static SM_90A: &KernelImage<[u8]> = &KernelImage(*include_bytes!(concat!(env!("OUT_DIR"), "/sm_90a")));
static PORTABLE_PTX: &KernelImage<[u8]> =
    &KernelImage(*include_bytes!(concat!(env!("OUT_DIR"), "/compute_75")));

/// The thread block configuration that a kernel in `csrc/` expects.
#[derive(Clone, Copy)]
struct BlockConfig {
    thread_count: u32,
    /// The number of items of [`KernelLaunch::width`] that one block processes.
    width: u32,
    shared_memory_bytes: u32,
}

const ELEMENTWISE_BLOCK_CONFIG: BlockConfig =
    BlockConfig { thread_count: 256, width: 256, shared_memory_bytes: 0 };
const REDUCTION_BLOCK_CONFIG: BlockConfig =
    BlockConfig { thread_count: 256, width: 64, shared_memory_bytes: 0 };
/// Shared memory contains one output tile and two input stages.
const CONVOLUTION_BLOCK_CONFIG: BlockConfig =
    BlockConfig { thread_count: 128, width: 1, shared_memory_bytes: (32 + 2 * 36) << 10 };

const KERNELS: [(Kernel, &CStr, BlockConfig); 9] = [
    (Kernel::GenerateMask, c"generate_mask", ELEMENTWISE_BLOCK_CONFIG),
    (Kernel::Epilogue, c"epilogue", ELEMENTWISE_BLOCK_CONFIG),
    (Kernel::Convolve, c"convolve", CONVOLUTION_BLOCK_CONFIG),
    (Kernel::Moments, c"moments", REDUCTION_BLOCK_CONFIG),
    (Kernel::NormCoefficients, c"norm_coefficients", REDUCTION_BLOCK_CONFIG),
    (Kernel::GradientSums, c"gradient_sums", REDUCTION_BLOCK_CONFIG),
    (Kernel::NormGradients, c"norm_gradients", REDUCTION_BLOCK_CONFIG),
    (Kernel::NormBackward, c"norm_backward", ELEMENTWISE_BLOCK_CONFIG),
    (Kernel::Adam, c"adam", ELEMENTWISE_BLOCK_CONFIG),
];

/// The loaded kernel functions of one GPU.
pub struct KernelModule(Vec<(Kernel, CUfunction, BlockConfig)>);

impl KernelModule {
    /// Loads the image for `compute_capability` into the current CUDA context. It is never unloaded.
    pub fn load(compute_capability: (i32, i32)) -> Result<Self> {
        let image = match compute_capability {
            (8, _) => SM_80,
            HOPPER_COMPUTE_CAPABILITY => SM_90A,
            _ => PORTABLE_PTX,
        };
        // SAFETY: NVRTC produced the image, and the module is never unloaded.
        let module = check_cuda(unsafe { cuda::module::load_data(image.0.as_ptr().cast()) })?;
        let load_function = |(kernel, name, block_config): (Kernel, &CStr, BlockConfig)| {
            // SAFETY: `module` is loaded, and `function` is a handle that the driver returned.
            unsafe {
                let function = check_cuda(cuda::module::get_function(module, name.into()))?;
                let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                check_cuda(cuda::function::set_function_attribute(
                    function,
                    attribute,
                    block_config.shared_memory_bytes as i32,
                ))?;
                Ok((kernel, function, block_config))
            }
        };
        let supported_kernels = KERNELS
            .into_iter()
            .filter(|entry| entry.0 != Kernel::Convolve || compute_capability == HOPPER_COMPUTE_CAPABILITY);
        supported_kernels.map(load_function).collect::<Result<_>>().map(Self)
    }

    /// Enqueues `launch` on `stream`.
    pub fn launch(&self, launch: &KernelLaunch, stream: CUstream) -> Result<()> {
        let kernel_entry = self.0.iter().find(|entry| entry.0 == launch.kernel);
        let &(_, function, block_config) = kernel_entry
            .with_context(|| format!("the kernel {:?} is not available on this GPU", launch.kernel))?;
        let (grid, mut width) =
            ((launch.width.div_ceil(block_config.width), launch.row_stride, 1), launch.width);
        let mut parameters = [launch.arguments.cast_mut(), (&raw mut width).cast()];
        // SAFETY: a `KernelLaunch` points to valid arguments for its kernel, and the driver copies them.
        // libtorch reuses a tensor's memory only later in the same stream.
        check_cuda(unsafe {
            cuda::launch_kernel(
                function,
                grid,
                (block_config.thread_count, 1, 1),
                block_config.shared_memory_bytes,
                stream,
                &mut parameters,
            )
        })
    }
}
