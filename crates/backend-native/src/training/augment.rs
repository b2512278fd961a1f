//! Normalizes and warps a batch of training images.

use mcctl_backend_api::{ImagesView, TrainingExample};
use mcctl_model::ImageShape;
use rayon::prelude::*;

use crate::simd::{ChannelBlock, LANES, count_channel_blocks};

/// Writes the batch to `out` in feature map layout. Padding channels are not modified.
pub fn augment_batch(images: ImagesView, batch: &[TrainingExample], out: &mut [ChannelBlock]) {
    let ImageShape { height, width, channel_count } = images.shape;
    out.par_chunks_mut(height * width * count_channel_blocks(channel_count)).zip(batch).for_each(
        |(out, example)| {
            let pixels = images.get_image(example.image_index);
            let normalize_coordinate = |index: usize, size: usize| (2 * index + 1) as f32 / size as f32 - 1.0;
            let x_coordinates = Vec::from_iter((0..width).map(|column| normalize_coordinate(column, width)));
            for (row, out) in out.chunks_mut(width * count_channel_blocks(channel_count)).enumerate() {
                let y = normalize_coordinate(row, height);
                for (column, x) in x_coordinates.iter().enumerate() {
                    let [source_x, source_y] =
                        example.warp.map(|[x_factor, y_factor, shift]| x_factor * x + y_factor * y + shift);
                    let ((left, right, x_fraction), (top, bottom, y_fraction)) =
                        (find_neighbor_pixels(source_x, width), find_neighbor_pixels(source_y, height));
                    for channel in 0..channel_count {
                        let get_pixel = |row: usize, column: usize| {
                            f32::from(pixels[(row * width + column) * channel_count + channel])
                        };
                        let [upper, lower] = [top, bottom].map(|row| {
                            get_pixel(row, left) + x_fraction * (get_pixel(row, right) - get_pixel(row, left))
                        });
                        out[channel / LANES * width + column].0[channel % LANES] =
                            ImagesView::normalize_pixel(upper + y_fraction * (lower - upper));
                    }
                }
            }
        },
    );
}

/// Returns the two pixels adjacent to `coordinate`, in [-1, 1], and the interpolation weight of the second.
fn find_neighbor_pixels(coordinate: f32, size: usize) -> (usize, usize, f32) {
    let coordinate = (((coordinate + 1.0) * size as f32 - 1.0) / 2.0).clamp(0.0, (size - 1) as f32);
    let lower_index = coordinate as u32;
    (lower_index as usize, (lower_index as usize + 1).min(size - 1), coordinate - lower_index as f32)
}
