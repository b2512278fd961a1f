//! The reference implementation of the network: scalar `f64` loops on full `[row, column, channel]` maps.

use itertools::iproduct;
use mcctl_model::{NORM_EPSILON, Network};
use mcctl_spec::random::RngKey;
use ndarray::{Array1, Array3};

/// Shape `[row, column, channel]`.
pub type FeatureMap = Array3<f64>;

/// A network with `f64` weights, in the layout of [`Network::list_parameters`].
pub struct ReferenceNetwork<'a> {
    pub network: &'a Network,
    pub weights: Vec<f64>,
}

impl<'a> ReferenceNetwork<'a> {
    /// Converts `weights` to `f64`.
    pub fn new(network: &'a Network, weights: &[f32]) -> Self {
        Self { network, weights: weights.iter().map(|&weight| weight.into()).collect() }
    }

    /// Applies the convolution, bias and ReLU of block `block_index` to `input`.
    pub fn compute_activations(&self, block_index: usize, input: &FeatureMap) -> FeatureMap {
        let (block, (height, width, input_channel_count)) = (&self.network.blocks[block_index], input.dim());
        FeatureMap::from_shape_fn(
            (height, width, block.feature_map.channel_count),
            |(row, column, output_channel)| {
                let terms = iproduct!(0..input_channel_count, 0..3, 0..3).map(
                    |(channel, kernel_row, kernel_column)| {
                        let value = input.get([
                            (row + kernel_row).wrapping_sub(1),
                            (column + kernel_column).wrapping_sub(1),
                            channel,
                        ]);
                        value.unwrap_or(&0.0)
                            * self.weights[block.kernel.range.start
                                + (output_channel * input_channel_count + channel) * 9
                                + kernel_row * 3
                                + kernel_column]
                    },
                );
                (self.weights[block.bias.range.start + output_channel] + terms.sum::<f64>()).max(0.0)
            },
        )
    }

    /// Applies batch norm and pooling. Uses `batch_statistics`, as `(mean, variance)`, or else the running
    /// statistics.
    pub fn compute_block_output(
        &self,
        block_index: usize,
        feature_map: &FeatureMap,
        batch_statistics: Option<&[(f64, f64)]>,
    ) -> FeatureMap {
        let block = &self.network.blocks[block_index];
        let normalized = FeatureMap::from_shape_fn(feature_map.dim(), |(row, column, channel)| {
            let [scale, shift, mean, variance] =
                [&block.scale, &block.shift, &block.running_mean, &block.running_variance]
                    .map(|vector| self.weights[vector.range.start + channel]);
            let (mean, variance) = batch_statistics.map_or((mean, variance), |moments| moments[channel]);
            scale * (feature_map[[row, column, channel]] - mean) / (variance + NORM_EPSILON).sqrt() + shift
        });
        let pool_size = if block.has_pooling { 2 } else { 1 };
        FeatureMap::from_shape_fn(
            (block.output.height, block.output.width, block.output.channel_count),
            |(row, column, channel)| {
                let window = iproduct!(0..pool_size, 0..pool_size).map(|(kernel_row, kernel_column)| {
                    normalized[[pool_size * row + kernel_row, pool_size * column + kernel_column, channel]]
                });
                window.fold(f64::MIN, f64::max)
            },
        )
    }

    /// Multiplies the `output` of block `block_index` by its noise factors.
    pub fn apply_noise(&self, block_index: usize, output: &FeatureMap, noise_key: RngKey) -> FeatureMap {
        let (noise, (_, width, channel_count)) = (self.network.blocks[block_index].noise, output.dim());
        FeatureMap::from_shape_fn(output.dim(), |(row, column, channel)| {
            noise.compute_factor(noise_key.fold_in(block_index), row * width + column, channel, channel_count)
                * output[[row, column, channel]]
        })
    }

    /// Applies the last block's noise and the classifier head to that block's `output`.
    pub fn compute_logits(&self, output: &FeatureMap, noise_key: RngKey) -> Array1<f64> {
        let (head, features) =
            (&self.network.head, self.apply_noise(self.network.blocks.len() - 1, output, noise_key));
        let weight_rows = self.weights[head.weight.range.clone()]
            .chunks(features.len())
            .zip(&self.weights[head.bias.range.clone()]);
        weight_rows
            .map(|(row, bias)| {
                bias + features
                    .view()
                    .permuted_axes([2, 0, 1])
                    .iter()
                    .zip(row)
                    .map(|(feature, weight)| feature * weight)
                    .sum::<f64>()
            })
            .collect()
    }

    /// Returns each block's ReLU activations in one trial.
    pub fn run_trial(&self, image: &FeatureMap, noise_key: RngKey) -> Vec<FeatureMap> {
        let mut feature_maps = vec![self.compute_activations(0, image)];
        for block_index in 1..self.network.blocks.len() {
            let input = self.apply_noise(
                block_index - 1,
                &self.compute_block_output(block_index - 1, &feature_maps[block_index - 1], None),
                noise_key,
            );
            feature_maps.push(self.compute_activations(block_index, &input));
        }
        feature_maps
    }

    /// Returns a batch's mean cross-entropy in training mode, and each block's batch statistics.
    pub fn compute_loss(
        &self,
        images: &[FeatureMap],
        labels: &[usize],
        noise_keys: &[RngKey],
    ) -> (f64, Vec<Vec<(f64, f64)>>) {
        let (mut outputs, mut batch_statistics) = (images.to_vec(), Vec::new());
        for block_index in 0..self.network.blocks.len() {
            let compute_input = |(output, &noise_key)| {
                block_index.checked_sub(1).map_or(FeatureMap::clone(output), |previous_index| {
                    self.apply_noise(previous_index, output, noise_key)
                })
            };
            let feature_maps =
                Vec::from_iter(outputs.iter().zip(noise_keys).map(|output_and_key| {
                    self.compute_activations(block_index, &compute_input(output_and_key))
                }));
            batch_statistics.push(Vec::from_iter((0..feature_maps[0].dim().2).map(|channel| {
                let values =
                    Array1::from_iter(feature_maps.iter().flat_map(|feature_map| {
                        feature_map.index_axis(ndarray::Axis(2), channel).to_owned()
                    }));
                (values.mean().unwrap(), values.var(0.0))
            })));
            outputs = feature_maps
                .iter()
                .map(|feature_map| {
                    self.compute_block_output(block_index, feature_map, Some(&batch_statistics[block_index]))
                })
                .collect();
        }
        let losses = outputs.iter().zip(labels).zip(noise_keys).map(|((output, &label), &noise_key)| {
            let logits = self.compute_logits(output, noise_key);
            logits.exp().sum().ln() - logits[label]
        });
        (losses.sum::<f64>() / images.len() as f64, batch_statistics)
    }
}
