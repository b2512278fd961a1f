//! The network's computation graph, and the layout of its parameters in one flat buffer.

use std::ops::Range;

use crate::{Architecture, ImageShape, Noise};

/// Batch norm's epsilon: the default of TensorFlow, which the paper used.
pub const NORM_EPSILON: f64 = 1e-3;
/// The weight of each batch in batch norm's running statistics: TensorFlow's default.
pub const NORM_MOMENTUM: f64 = 0.01;

/// The producer of a node's input tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorSource {
    Image,
    /// The output of the block at this index, after its noise.
    Block(usize),
}

/// A parameter tensor, with PyTorch's name and layout.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    /// Its range in the flat buffer of all weights.
    pub range: Range<usize>,
}

/// A 3x3 convolution with "same" padding, ReLU (whose output is recorded), batch norm, an optional 2x2
/// max pool, and noise.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub input: TensorSource,
    /// The shape of the ReLU's output.
    pub feature_map: ImageShape,
    pub has_pooling: bool,
    /// The shape after pooling.
    pub output: ImageShape,
    pub noise: Noise,
    pub kernel: Parameter,
    pub bias: Parameter,
    /// Batch norm's gamma.
    pub scale: Parameter,
    /// Batch norm's beta.
    pub shift: Parameter,
    pub running_mean: Parameter,
    pub running_variance: Parameter,
}

/// The classifier: one dense layer on its input, flattened in channel-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub input: TensorSource,
    pub weight: Parameter,
    pub bias: Parameter,
}

/// The computation graph of an [`Architecture`].
///
/// The flat weight buffer contains the convolution kernels, then the other trainable parameters, then
/// batch norm's running statistics, so L2 regularization and Adam each operate on a prefix.
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub input: ImageShape,
    pub class_count: usize,
    /// In topological order.
    pub blocks: Vec<Block>,
    pub head: Head,
    /// The length of the buffer's prefix that contains the kernels.
    pub kernel_value_count: usize,
    /// The length of the buffer's prefix that contains all trainable parameters.
    pub trainable_value_count: usize,
    /// The length of the buffer.
    pub value_count: usize,
}

impl Network {
    /// Builds the graph with the training dropout rates, unless `test_dropout` overrides them.
    pub fn new(architecture: &Architecture, test_dropout: Option<f64>) -> Self {
        let dropout_rates = architecture.resolve_test_rates(test_dropout);
        let layers = architecture.channels.iter().flat_map(|group| {
            group.iter().enumerate().map(|(index, &channel_count)| (channel_count, index + 1 == group.len()))
        });
        let create_parameter =
            |name: String, shape: &[usize]| Parameter { name, shape: shape.to_vec(), range: 0..0 };
        let (mut input, mut input_shape) = (TensorSource::Image, architecture.input);
        let mut blocks = Vec::new();
        for (index, ((channel_count, has_pooling), rate)) in layers.zip(dropout_rates).enumerate() {
            let feature_map = ImageShape { channel_count, ..input_shape };
            let stride = if has_pooling { 2 } else { 1 };
            let output = ImageShape {
                height: feature_map.height / stride,
                width: feature_map.width / stride,
                channel_count,
            };
            blocks.push(Block {
                input,
                feature_map,
                has_pooling,
                output,
                noise: Noise::new(architecture.noise, rate),
                kernel: create_parameter(
                    format!("conv.{index}.weight"),
                    &[channel_count, input_shape.channel_count, 3, 3],
                ),
                bias: create_parameter(format!("conv.{index}.bias"), &[channel_count]),
                scale: create_parameter(format!("norm.{index}.weight"), &[channel_count]),
                shift: create_parameter(format!("norm.{index}.bias"), &[channel_count]),
                running_mean: create_parameter(format!("norm.{index}.running_mean"), &[channel_count]),
                running_variance: create_parameter(format!("norm.{index}.running_var"), &[channel_count]),
            });
            (input, input_shape) = (TensorSource::Block(index), output);
        }
        let class_count = architecture.class_count;
        let mut head = Head {
            input,
            weight: create_parameter("head.weight".into(), &[class_count, input_shape.value_count()]),
            bias: create_parameter("head.bias".into(), &[class_count]),
        };
        let kernel_value_count = assign_ranges(0, blocks.iter_mut().map(|block| &mut block.kernel));
        let per_channel_parameters =
            blocks.iter_mut().flat_map(|block| [&mut block.bias, &mut block.scale, &mut block.shift]);
        let trainable_value_count = assign_ranges(
            kernel_value_count,
            per_channel_parameters.chain([&mut head.weight, &mut head.bias]),
        );
        let running_statistics =
            blocks.iter_mut().flat_map(|block| [&mut block.running_mean, &mut block.running_variance]);
        let value_count = assign_ranges(trainable_value_count, running_statistics);
        Self {
            input: architecture.input,
            class_count,
            blocks,
            head,
            kernel_value_count,
            trainable_value_count,
            value_count,
        }
    }

    /// Returns all parameters, in the order of the flat buffer.
    pub fn list_parameters(&self) -> Vec<&Parameter> {
        let block_parameters = self.blocks.iter().flat_map(|block| {
            [
                &block.kernel,
                &block.bias,
                &block.scale,
                &block.shift,
                &block.running_mean,
                &block.running_variance,
            ]
        });
        let mut parameters: Vec<_> = block_parameters.chain([&self.head.weight, &self.head.bias]).collect();
        parameters.sort_by_key(|parameter| parameter.range.start);
        parameters
    }

    /// Returns the shape of the tensor that `source` produces.
    pub fn get_shape(&self, source: TensorSource) -> ImageShape {
        match source {
            TensorSource::Image => self.input,
            TensorSource::Block(block_index) => self.blocks[block_index].output,
        }
    }

    /// Returns the noise that is applied to the output of `source`.
    pub fn get_noise(&self, source: TensorSource) -> Noise {
        match source {
            TensorSource::Image => Noise::None,
            TensorSource::Block(block_index) => self.blocks[block_index].noise,
        }
    }

    /// Whether `source` differs between trials. A deterministic tensor is computed once per stimulus.
    pub fn is_stochastic(&self, source: TensorSource) -> bool {
        match source {
            TensorSource::Image => false,
            TensorSource::Block(block_index) => {
                self.blocks[block_index].noise != Noise::None
                    || self.is_stochastic(self.blocks[block_index].input)
            }
        }
    }

    /// Returns the number of leading blocks whose input is deterministic.
    pub fn count_deterministic_blocks(&self) -> usize {
        self.blocks.iter().take_while(|block| !self.is_stochastic(block.input)).count()
    }

    /// Whether each block's output is the next block's input, and the last block's is the head's.
    pub fn is_sequential(&self) -> bool {
        let mut inputs = self.blocks.iter().map(|block| block.input).chain([self.head.input]).enumerate();
        inputs.all(|(index, input)| {
            input == index.checked_sub(1).map_or(TensorSource::Image, TensorSource::Block)
        })
    }

    /// Returns the last block, which the shuffle test and the decoders read.
    pub fn last_block(&self) -> &Block {
        &self.blocks[self.blocks.len() - 1]
    }
}

/// Assigns consecutive buffer ranges to `parameters` from `start_offset`, and returns the end offset.
fn assign_ranges<'a>(start_offset: usize, parameters: impl Iterator<Item = &'a mut Parameter>) -> usize {
    parameters.fold(start_offset, |start_offset, parameter| {
        parameter.range = start_offset..start_offset + parameter.shape.iter().product::<usize>();
        parameter.range.end
    })
}
