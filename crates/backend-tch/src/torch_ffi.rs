//! Bindings to the device-independent functions of `csrc/torch_ffi.cpp`.
#![expect(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use anyhow::{Result, bail};
use tch::Tensor;
use torch_sys::C_tensor;

unsafe extern "C" {
    fn mcctl_convolution_backward(
        gradient: *const C_tensor,
        input: *const C_tensor,
        kernel: *const C_tensor,
        needs_input_gradient: bool,
        gradients: &mut [*mut C_tensor; 2],
    ) -> *const c_char;
}

/// Returns the gradients of the kernel and of the input. The latter is an undefined tensor unless
/// `needs_input_gradient`. All tensors are in libtorch's NCHW dimension order.
pub fn compute_convolution_gradients(
    [output_gradient, input, kernel]: [&Tensor; 3],
    needs_input_gradient: bool,
) -> Result<[Tensor; 2]> {
    let mut gradients = [null_mut(); 2];
    // SAFETY: the tensors outlive the call, which on success transfers ownership of two new ones.
    unsafe {
        let [output_gradient, input, kernel] = [output_gradient, input, kernel].map(Tensor::as_ptr);
        check_torch(mcctl_convolution_backward(
            output_gradient,
            input,
            kernel,
            needs_input_gradient,
            &mut gradients,
        ))?;
        Ok(gradients.map(|tensor| Tensor::from_ptr(tensor)))
    }
}

/// Converts the return value of a `csrc/torch_ffi.cpp` function, null or an error message, into a `Result`.
pub fn check_torch(error_message: *const c_char) -> Result<()> {
    if error_message.is_null() {
        return Ok(());
    }
    // SAFETY: callers pass the pointer that `csrc/torch_ffi.cpp` has just returned on this thread.
    bail!("{}", unsafe { CStr::from_ptr(error_message) }.to_string_lossy())
}
