//! One module per output file format.

pub mod mat;
