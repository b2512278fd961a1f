//! OpenBLAS configuration, which must precede every LAPACK call in this crate.

use std::ffi::c_int;
use std::sync::Once;

/// Limits OpenBLAS to one thread. Callers are already parallel, and its rounding depends on its thread count.
#[allow(unsafe_code)]
pub fn disable_blas_threading() {
    // This also supplies ndarray-linalg's LAPACK routines.
    #[link(name = "openblas")]
    unsafe extern "C" {
        fn openblas_set_num_threads(thread_count: c_int);
    }
    static ONCE: Once = Once::new();
    // SAFETY: the signature matches OpenBLAS's, and `Once` blocks this crate's other calls until it returns.
    ONCE.call_once(|| unsafe { openblas_set_num_threads(1) });
}
