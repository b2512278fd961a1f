//! File formats of images, for both data sets and stimuli.
//!
//! To add a format, enable its decoder in the `image` crate or call it from [`decode`], list it in
//! [`extensions`], and detect its multi-frame files in [`frames`].

pub mod conform;
pub mod decode;
pub mod extensions;
mod frames;
pub mod numpy;
