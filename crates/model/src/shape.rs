//! The shape of an image or a feature map.

use serde::{Deserialize, Serialize};

/// The dimensions of an image or a feature map. `height` and `width` are in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageShape {
    pub height: usize,
    pub width: usize,
    #[serde(rename = "channels")]
    pub channel_count: usize,
}

impl ImageShape {
    /// Returns `height * width * channel_count`.
    pub fn value_count(&self) -> usize {
        self.height * self.width * self.channel_count
    }
}

impl std::fmt::Display for ImageShape {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let color_mode = if self.channel_count == 1 { "gray" } else { "color" };
        write!(formatter, "{}x{} {color_mode}", self.width, self.height)
    }
}
