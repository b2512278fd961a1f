//! The dimensions of Winograd tiles and 3x3 filters.

use crate::gemm::MAX_PANELS;
use crate::simd::{ChannelBlock, LANES};

/// The side length of an output tile.
pub const TILE_SIZE: usize = 4;
/// The side length of an input tile.
pub const INPUT_TILE_SIZE: usize = TILE_SIZE + 2;
/// The number of values in a transformed tile.
pub const POSITION_COUNT: usize = INPUT_TILE_SIZE * INPUT_TILE_SIZE;

/// One tile's GEMM results, with layout `[position, panel]`.
pub type TileProducts = [[ChannelBlock; MAX_PANELS]; POSITION_COUNT];
/// The length of [`TileProducts`] in channel blocks.
pub const TILE_PRODUCTS_LENGTH: usize = MAX_PANELS * POSITION_COUNT;
/// The number of weights in a 3x3 filter.
pub const TAP_COUNT: usize = 9;
/// The length of the filters from 16 input channels to one block of output channels.
pub const FILTER_BLOCK_LENGTH: usize = LANES * TAP_COUNT;
