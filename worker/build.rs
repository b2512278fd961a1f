//! Sets the rpath of this package's binaries, so that they run without `LD_LIBRARY_PATH`.

use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-env-changed=LIBRARY_PATH");
    let torch_directory = env::var_os("DEP_TCH_LIBTORCH_LIB");
    let library_path = env::var_os("LIBRARY_PATH").unwrap_or_default();
    for directory in torch_directory
        .iter()
        .map(Into::into)
        .chain(env::split_paths(&library_path))
        .flat_map(fs::canonicalize)
    {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{}", directory.display());
    }
    if torch_directory.is_some() {
        // No symbol of libtorch's CUDA library is referenced, so the linker would drop it and disable GPU
        // support. `libtorch.so` depends on it.
        println!("cargo::rustc-link-arg=-Wl,--no-as-needed,-ltorch");
    }
}
