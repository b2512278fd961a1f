//! Selects a GEMM kernel for this CPU.

use anyhow::{Context, Result, bail};
use mcctl_backend_api::Precision;
use mcctl_model::Choice;
use pulp::Arch;

use super::kernel::GemmKernel;

/// Returns the fastest GEMM kernel with `precision` that this CPU supports and that passes its self-check.
pub fn select_gemm_kernel(precision: Precision) -> Result<GemmKernel> {
    let is_correct = |gemm_kernel: &GemmKernel| {
        let has_passed = gemm_kernel.passes_self_check();
        if !has_passed {
            tracing::warn!(
                "the GEMM kernel `{gemm_kernel}` failed its self-check on this CPU and is disabled"
            );
        }
        has_passed
    };
    let mut available_kernels = GemmKernel::list_available_kernels(detect_instruction_set()?).into_iter();
    let selected_kernel = available_kernels.find(|candidate| {
        [Precision::Auto, candidate.precision()].contains(&precision) && is_correct(candidate)
    });
    selected_kernel.with_context(|| {
        let requirement = match precision {
            Precision::Bf16 => "AMX",
            Precision::I16 => "AVX2",
            _ => "a GEMM kernel that passes its self-check",
        };
        format!(
            "the native back end requires {requirement} for precision \"{}\"; \
             set `cluster.precision` to \"auto\"",
            precision.as_str()
        )
    })
}

fn detect_instruction_set() -> Result<Arch> {
    match (std::env::var("MCCTL_MAX_ISA").unwrap_or_default().to_lowercase().as_str(), Arch::new()) {
        #[cfg(target_arch = "x86_64")]
        ("avx2", Arch::V4(simd)) => Ok(Arch::V3(*simd)),
        ("" | "avx2", arch) => Ok(arch),
        (value, _) => bail!("MCCTL_MAX_ISA is {value:?}; set it to avx2, or unset it"),
    }
}

/// Returns every GEMM kernel that this CPU supports, for each instruction set. Test builds add emulated AMX.
pub fn list_gemm_kernels() -> Vec<GemmKernel> {
    let archs = match Arch::new() {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(simd) => vec![Arch::V4(simd), Arch::V3(*simd), Arch::Scalar],
        Arch::Scalar => vec![Arch::Scalar],
        arch => vec![arch, Arch::Scalar],
    };
    let gemm_kernels = archs.into_iter().flat_map(GemmKernel::list_available_kernels);
    #[cfg(any(test, feature = "testing"))]
    let gemm_kernels = gemm_kernels.chain([GemmKernel::with_emulated_amx(Arch::new())]);
    gemm_kernels.collect()
}
