//! The weights, gradients and activations of a network during training.

use mcctl_model::{ImageShape, Network};

use crate::feature_maps::{ChannelAffine, LayerInput};
use crate::gemm::GemmKernel;
use crate::map_layout::FeatureMapLayout;
use crate::noise::NoiseMasks;
use crate::parameter_layout::ParameterLayout;
use crate::simd::{ChannelBlock, flatten};

/// A network in training. The sibling modules implement its forward and backward passes.
pub struct Model<'a> {
    pub gemm_kernel: GemmKernel,
    pub network: &'a Network,
    pub layout: &'a ParameterLayout<'a>,
    pub weights: Vec<ChannelBlock>,
    pub gradient: Vec<ChannelBlock>,
    /// The input images, then each block's output.
    pub outputs: Vec<BlockOutput>,
    /// The size of the current batch.
    pub image_count: usize,
    pub thread_count: usize,
}

/// A block's forward pass results, saved for the backward pass.
pub struct BlockOutput {
    pub map_layout: FeatureMapLayout,
    /// After ReLU and the max pool.
    pub maps: Vec<ChannelBlock>,
    /// Before the max pool, with the sign bit set on the selected values. Empty if the block has no pool.
    pub unpooled_maps: Vec<ChannelBlock>,
    pub mean: Vec<ChannelBlock>,
    pub variance: Vec<ChannelBlock>,
    pub affine: ChannelAffine,
    pub noise: Option<NoiseMasks>,
}

impl<'a> Model<'a> {
    /// Packs `weights` and allocates activations for batches of up to `image_count` images.
    pub fn new(
        gemm_kernel: GemmKernel,
        network: &'a Network,
        layout: &'a ParameterLayout,
        weights: &[f32],
        image_count: usize,
    ) -> Self {
        let allocate_output = |shape: ImageShape, unpooled_shape: Option<ImageShape>| {
            let map_layout = FeatureMapLayout::from_shape(shape);
            BlockOutput {
                maps: vec![ChannelBlock::default(); image_count * map_layout.get_length()],
                unpooled_maps: vec![
                    ChannelBlock::default();
                    unpooled_shape.map_or(0, |shape| image_count
                        * FeatureMapLayout::from_shape(shape).get_length())
                ],
                mean: Vec::new(),
                variance: Vec::new(),
                affine: ChannelAffine::identity(map_layout.channel_block_count),
                noise: None,
                map_layout,
            }
        };
        let block_outputs = network
            .blocks
            .iter()
            .map(|block| allocate_output(block.output, block.has_pooling.then_some(block.feature_map)));
        Self {
            gemm_kernel,
            network,
            layout,
            weights: layout.pack_values(weights),
            gradient: vec![ChannelBlock::default(); layout.trainable_length],
            outputs: [allocate_output(network.input, None)].into_iter().chain(block_outputs).collect(),
            image_count,
            thread_count: 1,
        }
    }

    /// Returns the number of images per parallel convolution job.
    pub fn get_images_per_job(&self, map_shape: ImageShape) -> usize {
        // Small jobs balance the load, but each GEMM needs enough rows to be efficient.
        const MIN_PIXELS_PER_JOB: usize = 1024;
        MIN_PIXELS_PER_JOB
            .div_ceil(map_shape.height * map_shape.width)
            .min(self.image_count.div_ceil(self.thread_count))
    }
}

impl BlockOutput {
    /// Returns this output as the next layer's input, with batch norm and noise applied on read.
    pub fn view_input(&self, gemm_kernel: GemmKernel) -> LayerInput<'_> {
        let Self { map_layout, maps, affine, noise, .. } = self;
        LayerInput {
            arch: gemm_kernel.arch,
            map_layout,
            maps,
            first_image_index: 0,
            repeat_count: 1,
            affine,
            noise: noise.as_ref(),
        }
    }
}

/// Reduces `sums[image, 2, channel block]` over images to one pair per channel.
pub fn reduce_image_sums(sums: &[ChannelBlock], channel_block_count: usize) -> Vec<[f64; 2]> {
    let mut channel_sums = vec![[0.0; 2]; flatten(&sums[..channel_block_count]).len()];
    for (index, sums) in sums.chunks(channel_block_count).enumerate() {
        channel_sums
            .iter_mut()
            .zip(flatten(sums))
            .for_each(|(channel_sum, &sum)| channel_sum[index % 2] += f64::from(sum));
    }
    channel_sums
}
