//! Parsers for NumPy arrays and CSV tables.
//!
//! Error messages include the line number or the array name. The caller adds the file's path.

mod decimal;
pub mod element;
pub mod numpy;
pub mod table;

/// The maximum compression ratio of DEFLATE. A header that declares a higher ratio is corrupt.
pub const MAX_DEFLATE_RATIO: u64 = 1032;

/// The error message for a binary file that cannot be decoded.
pub const CORRUPT_FILE_MESSAGE: &str = "the file is truncated or corrupt; copy or save it again";
