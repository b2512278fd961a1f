//! Estimates of the host memory that each back end uses. Sizes are `f64` bytes, because products of the sweep
//! file's maximum values overflow `usize`.

use std::ops::Range;

use mcctl_model::{Block, ImageShape, LayerRegion, Network, RegionPlan};

/// The height of a Winograd tile. A band that starts at a multiple of it has the same tiling as the full map.
pub const BAND_ALIGNMENT: usize = 4;

/// `1 / RESERVE_DIVISOR` of a worker's memory is reserved for caches, scratch buffers and the allocator.
const RESERVE_DIVISOR: usize = 8;

/// Bytes per mebibyte.
pub const MIB: f64 = (1 << 20) as f64;
/// The native back end pads channel counts to a multiple of this many `f32` values.
const LANE_COUNT: usize = 16;
const MAX_NATIVE_BATCH_SIZE: usize = 64;
const MAX_NATIVE_BATCH_BYTES: f64 = 32.0 * MIB;
/// The target size of the feature maps in one native pass. A pass has at least one trial.
const NATIVE_PASS_BYTES: f64 = 8.0 * MIB;
/// The number of `f32` values per channel in one chunk of Winograd tiles.
const TRANSFORMED_VALUES_PER_CHANNEL: f64 = 128.0 * 36.0;
/// The maximum number of feature map values in one libtorch forward pass on a CPU.
pub const TORCH_CPU_CHUNK_VALUE_COUNT: usize = 1 << 21;
/// The maximum number of feature map values in one libtorch forward pass on a GPU.
pub const GPU_CHUNK_VALUE_COUNT: usize = 1 << 26;
/// The maximum number of trials in one libtorch forward pass.
pub const MAX_TORCH_CHUNK_SIZE: usize = 8192;
/// The number of libtorch forward passes in one sampler call of the preferred batch size.
pub const TORCH_CHUNKS_PER_CALL: usize = 4;
/// The number of copies of a feature map that libtorch's unfused operations keep allocated.
const TORCH_MAP_COPY_COUNT: f64 = 5.0;

/// A combination of back end and device type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExecutionTarget {
    /// The native back end, which runs on the CPU.
    Native,
    /// libtorch on the CPU.
    TorchCpu,
    /// libtorch on a GPU. Feature maps are in device memory, which the back end manages itself.
    Gpu,
}

/// Returns the native sampler's batch size in trials, limited by its per-stimulus feature map copies.
pub fn get_native_batch_size(network: &Network) -> usize {
    let shapes = network.blocks.iter().map(|block| block.output).chain([network.input]);
    ((MAX_NATIVE_BATCH_BYTES / get_max_size(shapes.map(get_padded_bytes))) as usize)
        .clamp(1, MAX_NATIVE_BATCH_SIZE)
}

impl ExecutionTarget {
    /// Returns the memory of an idle worker.
    pub fn get_runtime_bytes(self) -> usize {
        match self {
            Self::Native => 96 << 20,
            Self::TorchCpu => 384 << 20,
            Self::Gpu => 1 << 30,
        }
    }

    /// Returns [`crate::Sampler::get_batch_size`], or for a GPU its upper bound.
    pub fn get_batch_size(self, network: &Network) -> usize {
        match self {
            Self::Native => get_native_batch_size(network),
            _ => TORCH_CHUNKS_PER_CALL * self.get_torch_chunk_size(network, &RegionPlan::full(network)),
        }
    }

    /// Returns the size of a sampler's copies of the weights.
    pub fn get_sampler_bytes(self, network: &Network) -> f64 {
        let [filter_bytes, head_bytes] = get_padded_weight_bytes(network);
        match self {
            // Filters are stored untransformed, Winograd-transformed (4 times the size) and as GEMM operands.
            Self::Native => 6.0 * filter_bytes + 2.5 * head_bytes,
            Self::TorchCpu => 3.0 * 4.0 * network.value_count as f64,
            Self::Gpu => 4.0 * network.value_count as f64,
        }
    }

    /// Returns the working memory of one sampler call on `stimulus_count` images, excluding its results.
    pub fn get_call_bytes(self, network: &Network, plan: &RegionPlan, stimulus_count: usize) -> f64 {
        let image_bytes = 4.0 * (stimulus_count * network.input.value_count()) as f64;
        match self {
            Self::Native => {
                let stem_bytes =
                    get_adjacent_map_bytes(network, plan, 0..network.count_deterministic_blocks());
                image_bytes + stimulus_count as f64 * (get_padded_bytes(network.input) + stem_bytes)
            }
            Self::TorchCpu => {
                let value_count =
                    self.get_torch_chunk_size(network, plan) * plan.get_max_window_size(network);
                3.0 * image_bytes + TORCH_MAP_COPY_COUNT * 4.0 * value_count as f64
            }
            Self::Gpu => 2.0 * image_bytes,
        }
    }

    /// Returns each thread's working memory for a forward pass over `plan`.
    pub fn get_pass_bytes(self, network: &Network, plan: &RegionPlan) -> f64 {
        if self != Self::Native {
            return 0.0;
        }
        let map_bytes = get_adjacent_map_bytes(network, plan, 0..network.blocks.len());
        map_bytes.max((MAX_NATIVE_BATCH_SIZE as f64 * map_bytes).min(2.0 * NATIVE_PASS_BYTES))
            + get_transform_bytes(network)
    }

    /// Returns the shuffle test's memory for one stimulus: `row_count` rows of the last feature map for
    /// `trial_count` trials.
    pub fn get_shuffled_map_bytes(self, network: &Network, row_count: usize, trial_count: usize) -> f64 {
        let band_shape = ImageShape { height: row_count, ..network.last_block().feature_map };
        trial_count as f64
            * match self {
                // Includes the dropout masks of the pooled map.
                Self::Native => 1.04 * get_padded_bytes(band_shape),
                // The unpooled and pooled maps, each both in chunks and concatenated.
                Self::TorchCpu => 2.5 * 4.0 * band_shape.value_count() as f64,
                Self::Gpu => 0.0,
            }
    }

    /// Returns the size of a shuffler's copy of the permutations of `trial_count` trials.
    pub fn get_permutation_bytes(self, network: &Network, trial_count: usize) -> f64 {
        let map_shape = network.last_block().feature_map;
        trial_count as f64
            * match self {
                Self::Native => get_padded_bytes(map_shape) / 2.0,
                Self::TorchCpu => 2.0 * 2.0 * map_shape.value_count() as f64,
                Self::Gpu => 0.0,
            }
    }

    /// Returns the working memory of a training epoch, excluding its [`crate::TrainingState`].
    pub fn get_training_bytes(self, network: &Network, batch_size: usize, thread_count: usize) -> f64 {
        match self {
            Self::Native => {
                let list_output_bytes = || network.blocks.iter().map(|block| get_padded_bytes(block.output));
                let unpooled_bytes = network
                    .blocks
                    .iter()
                    .filter(|block| block.has_pooling)
                    .map(|block| get_padded_bytes(block.feature_map));
                // Dropout masks add at most 1/8 to the outputs, and two gradients are allocated at a time.
                let example_bytes = get_padded_bytes(network.input)
                    + 1.125 * list_output_bytes().sum::<f64>()
                    + unpooled_bytes.sum::<f64>()
                    + 2.0 * get_max_size(list_output_bytes());
                let [filter_bytes, head_bytes] = get_padded_weight_bytes(network);
                let max_filter_bytes =
                    get_max_size(network.blocks.iter().map(|block| get_filter_bytes(network, block)));
                // Weights, gradient and Adam's moments; then one layer's transformed filters and partial
                // sums.
                4.0 * (filter_bytes + head_bytes)
                    + 5.0 * max_filter_bytes
                    + batch_size as f64 * example_bytes
                    + thread_count as f64 * get_transform_bytes(network)
            }
            Self::TorchCpu => {
                let map_value_count: usize =
                    network.blocks.iter().map(|block| block.feature_map.value_count()).sum();
                let example_bytes =
                    TORCH_MAP_COPY_COUNT * 4.0 * (map_value_count + network.input.value_count()) as f64;
                6.0 * 4.0 * network.value_count as f64 + batch_size as f64 * example_bytes
            }
            Self::Gpu => 3.0 * 4.0 * network.value_count as f64,
        }
    }

    fn get_torch_chunk_size(self, network: &Network, plan: &RegionPlan) -> usize {
        let value_count = if self == Self::Gpu { GPU_CHUNK_VALUE_COUNT } else { TORCH_CPU_CHUNK_VALUE_COUNT };
        (value_count / plan.get_max_window_size(network)).clamp(1, MAX_TORCH_CHUNK_SIZE)
    }
}

/// Returns the maximum of `sizes`, or 0 if there are none.
pub fn get_max_size(sizes: impl IntoIterator<Item = f64>) -> f64 {
    sizes.into_iter().fold(0.0, f64::max)
}

/// Rounds `channel_count` up to the native back end's channel block size.
pub fn pad_channel_count(channel_count: usize) -> f64 {
    channel_count.next_multiple_of(LANE_COUNT) as f64
}

/// Returns the size of an `f32` feature map of `shape` with padded channels.
pub fn get_padded_bytes(shape: ImageShape) -> f64 {
    4.0 * (shape.height * shape.width) as f64 * pad_channel_count(shape.channel_count)
}

fn get_filter_bytes(network: &Network, block: &Block) -> f64 {
    4.0 * 9.0
        * pad_channel_count(network.get_shape(block.input).channel_count)
        * pad_channel_count(block.feature_map.channel_count)
}

/// Returns the sizes of the convolution filters and of the dense layer.
fn get_padded_weight_bytes(network: &Network) -> [f64; 2] {
    [
        network.blocks.iter().map(|block| get_filter_bytes(network, block)).sum(),
        get_padded_bytes(network.last_block().output) * pad_channel_count(network.class_count),
    ]
}

/// Returns the maximum combined size of two consecutive feature maps in `block_range`, for one trial.
fn get_adjacent_map_bytes(network: &Network, plan: &RegionPlan, block_range: Range<usize>) -> f64 {
    let get_stored_bytes = |(block, region): (&Block, &LayerRegion)| {
        let window =
            if block.has_pooling { region.output_window.to_pooled() } else { region.output_window.clone() };
        4.0 * window.pixel_count() as f64 * pad_channel_count(block.feature_map.channel_count)
    };
    let sizes =
        network.blocks[block_range.clone()].iter().zip(&plan.regions[block_range]).map(get_stored_bytes);
    get_max_size(sizes.scan(0.0, |previous, size| Some(std::mem::replace(previous, size) + size)))
}

/// Returns the scratch memory of one convolution or filter gradient.
fn get_transform_bytes(network: &Network) -> f64 {
    let count_padded_channels = |block: &Block| {
        pad_channel_count(network.get_shape(block.input).channel_count)
            + pad_channel_count(block.feature_map.channel_count)
    };
    2.0 * MIB
        + 4.0
            * TRANSFORMED_VALUES_PER_CHANNEL
            * get_max_size(network.blocks.iter().map(count_padded_channels))
}

impl ExecutionTarget {
    /// Returns how much of a worker's memory limit, `worker_bytes`, is available to its tasks.
    pub fn get_task_budget_bytes(self, worker_bytes: usize) -> usize {
        (worker_bytes - worker_bytes / RESERVE_DIVISOR).saturating_sub(self.get_runtime_bytes())
    }

    /// The inverse of [`Self::get_task_budget_bytes`].
    pub fn get_required_worker_bytes(self, task_bytes: usize) -> usize {
        let required_bytes = task_bytes.saturating_add(self.get_runtime_bytes());
        required_bytes.saturating_add(required_bytes.div_ceil(RESERVE_DIVISOR - 1))
    }
}
