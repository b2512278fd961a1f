//! Layer metadata, so that callers need not infer a layer's properties from its position.

use crate::{Architecture, ImageShape, Network, TensorSource};

/// The metadata of one layer whose activations can be recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerInfo {
    /// The 1-based number that the `layer` column and command-line options use.
    pub number: usize,
    /// The module's name in the weights file, such as `conv.0`.
    pub name: String,
    /// The shape of the recorded feature map.
    pub shape: ImageShape,
    /// Whether the layer is downstream of a position where noise can be applied, regardless of the rate.
    pub can_vary: bool,
    /// Whether its activations are never negative, as the Fano factor requires.
    pub is_non_negative: bool,
}

impl LayerInfo {
    /// Returns the number of recorded neurons: the center unit of each channel.
    pub fn neuron_count(&self) -> usize {
        self.shape.channel_count
    }

    /// Returns the layer's index in [`Network::blocks`].
    pub fn block_index(&self) -> usize {
        self.number - 1
    }
}

impl Network {
    /// Returns all layers, in execution order.
    pub fn list_layers(&self) -> Vec<LayerInfo> {
        let layers = self.blocks.iter().enumerate().map(|(index, block)| LayerInfo {
            number: index + 1,
            name: block.kernel.name.trim_end_matches(".weight").into(),
            shape: block.feature_map,
            can_vary: block.input != TensorSource::Image,
            // Blocks are recorded directly after the ReLU.
            is_non_negative: true,
        });
        layers.collect()
    }

    /// Returns the layers that can vary, in the order of per-layer results and trial arrays.
    pub fn list_recorded_layers(&self) -> Vec<LayerInfo> {
        self.list_layers().into_iter().filter(|layer| layer.can_vary).collect()
    }
}

impl Architecture {
    /// See [`Network::list_layers`].
    pub fn list_layers(&self) -> Vec<LayerInfo> {
        Network::new(self, None).list_layers()
    }

    /// See [`Network::list_recorded_layers`].
    pub fn list_recorded_layers(&self) -> Vec<LayerInfo> {
        Network::new(self, None).list_recorded_layers()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recorded_layers_exclude_only_the_first_layer_at_any_dropout_rate() {
        for rate in [0.0, 0.5] {
            let architecture = Architecture {
                input: ImageShape { height: 8, width: 12, channel_count: 1 },
                class_count: 2,
                channels: vec![vec![3, 4], vec![5]],
                dropout: vec![rate, rate, 0.0],
                noise: Default::default(),
            };
            let layers = architecture.list_layers();
            let summaries = layers.iter().map(|layer| {
                (layer.number, layer.name.as_str(), layer.shape.width, layer.neuron_count(), layer.can_vary)
            });
            let expected =
                [(1, "conv.0", 12, 3, false), (2, "conv.1", 12, 4, true), (3, "conv.2", 6, 5, true)];
            assert_eq!(Vec::from_iter(summaries), expected);
            assert_eq!(architecture.list_recorded_layers(), layers[1..]);
        }
    }
}
