//! Compiles `csrc/`: the libtorch bindings that tch lacks, and the kernels for GPUs and the simulated GPU.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use cudarc::nvrtc::{result as nvrtc, sys};

const KERNEL_SOURCE_PATH: &str = "csrc/kernels.cu";
/// Cubins for the A100 and the H100, and PTX that the driver JIT-compiles for any other GPU.
const TARGETS: [&str; 3] = ["sm_80", "sm_90a", "compute_75"];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=csrc");
    let (library_directory, output_directory) =
        (fs::canonicalize(env::var("DEP_TCH_LIBTORCH_LIB")?)?, PathBuf::from(env::var("OUT_DIR")?));
    let (site_packages, has_cuda) =
        (library_directory.join("../.."), library_directory.join("libtorch_cuda.so").exists());

    let mut bindings_build = cc::Build::new();
    bindings_build.cpp(true).std("c++17").file("csrc/torch_ffi.cpp");
    if env::var_os("CARGO_FEATURE_TESTING").is_some() {
        compile_host_kernels(&output_directory)?;
        bindings_build.file("csrc/op_counts.cpp");
    }
    let mut include_directories = vec![library_directory.join("../include")];
    if has_cuda {
        // The wheel's CUDA headers have no `crt/` directory, but Triton's do.
        include_directories.extend(
            ["nvidia/cu13/include", "triton/backends/nvidia/include"]
                .map(|relative_path| site_packages.join(relative_path)),
        );
        bindings_build.define("WITH_CUDA", None);
    }
    for directory in include_directories {
        let hint = "install the torch 2.11.0 wheel from PyPI, with the packages that it requires";
        bindings_build
            .flag("-isystem")
            .flag(directory.canonicalize().with_context(|| format!("{directory:?} is missing; {hint}"))?);
    }
    bindings_build.try_compile("mcctl_torch_ffi")?;
    for library in
        ["torch_cpu", "c10"].into_iter().chain(["torch_cuda", "c10_cuda"].into_iter().filter(|_| has_cuda))
    {
        println!("cargo::rustc-link-lib={library}");
    }

    for target in TARGETS {
        let image = if has_cuda {
            compile_gpu_kernels(&site_packages.join("nvidia/cu13/lib"), target)?
        } else {
            Vec::new()
        };
        fs::write(output_directory.join(target), image)?;
    }
    Ok(())
}

/// Compiles the kernels as C++, for the simulated GPU.
fn compile_host_kernels(output_directory: &Path) -> Result<()> {
    let source_path = output_directory.join("kernels.cpp");
    fs::copy(KERNEL_SOURCE_PATH, &source_path)?;
    let mut build = cc::Build::new();
    build.cpp(true).file(source_path).include("csrc").flag("-fno-strict-aliasing");
    Ok(build.try_compile("mcctl_kernels")?)
}

/// Compiles the kernels with NVRTC, and returns the cubin or PTX for `target`.
#[expect(unsafe_code)]
fn compile_gpu_kernels(library_directory: &Path, target: &str) -> Result<Vec<u8>> {
    let source = CString::new(fs::read(KERNEL_SOURCE_PATH)?)?;
    // SAFETY: these are NVIDIA's libraries, loaded by path so that cudarc can resolve them by name.
    // `program` is never destroyed, and `image` has the size that NVRTC reported.
    unsafe {
        for library_name in ["libnvrtc-builtins.so.13.0", "libnvrtc.so.13"] {
            std::mem::forget(libloading::Library::new(library_directory.join(library_name))?);
        }
        let program = nvrtc::create_program(&source, None)?;
        if nvrtc::compile_program(program, &[format!("--gpu-architecture={target}"), "-Icsrc".into()])
            .is_err()
        {
            bail!(
                "{}",
                String::from_utf8_lossy(&Vec::from_iter(
                    nvrtc::get_program_log(program)?.iter().map(|&byte| byte as u8)
                ))
            );
        }
        if target.starts_with("compute") {
            return Ok(nvrtc::get_ptx(program)?.iter().map(|&byte| byte as u8).collect());
        }
        let mut cubin_size = 0;
        sys::nvrtcGetCUBINSize(program, &mut cubin_size).result()?;
        let mut image = vec![0u8; cubin_size];
        sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()).result()?;
        Ok(image)
    }
}
