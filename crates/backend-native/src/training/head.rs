//! The forward and backward passes of the dense layer and the loss.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, aview_mut1, aview1, s};

use super::backward::OutputGradient;
use super::model::Model;
use crate::buffer::ScratchBuffer;
use crate::simd::{ChannelBlock, flatten, flatten_mut};
use crate::winograd::{OutputStrip, RowSegment, RowSource};

impl Model<'_> {
    /// Sets the head's gradients. Returns the summed loss and the last block's output gradient.
    pub fn forward_backward_head(&mut self, labels: &[usize]) -> (f64, OutputGradient) {
        let (layout, last_output, image_count) =
            (self.layout, &self.outputs[self.outputs.len() - 1], labels.len());
        let (map_layout, input) = (&last_output.map_layout, last_output.view_input(self.gemm_kernel));
        let (row_count, column_count) = (map_layout.window.rows.len(), map_layout.window.columns.len());
        let mut features = ScratchBuffer::new(image_count * map_layout.get_length());
        for (batch_row, out) in features.chunks_mut(map_layout.channel_block_count * column_count).enumerate()
        {
            input.read_segment(
                &RowSegment {
                    image: batch_row / row_count,
                    row: batch_row % row_count,
                    columns: 0..column_count,
                    channel_blocks: 0..map_layout.channel_block_count,
                },
                out,
                column_count,
            );
        }
        let feature_count = flatten(&features).len() / image_count;
        let weight = view_matrix(&self.weights[layout.head_weight.clone()], feature_count);
        let mut logits = view_matrix(&features, image_count).dot(&weight)
            + aview1(flatten(&self.weights[layout.head_bias.clone()]));
        let loss = compute_loss_gradient(&mut logits, self.network.class_count, labels);

        aview_mut1(flatten_mut(&mut self.gradient[layout.head_bias.clone()]))
            .assign(&logits.sum_axis(Axis(0)));
        let mut weight_gradient =
            view_matrix_mut(&mut self.gradient[layout.head_weight.clone()], feature_count);
        general_mat_mul(1.0, &view_matrix(&features, image_count).t(), &logits, 0.0, &mut weight_gradient);
        general_mat_mul(1.0, &logits, &weight.t(), 0.0, &mut view_matrix_mut(&mut features, image_count));
        let gradient =
            self.backward_noise(last_output, image_count.div_ceil(self.thread_count), |images, sink| {
                for image in images {
                    let values = &features[image * map_layout.get_length()..];
                    sink(&OutputStrip {
                        image,
                        rows: 0..row_count,
                        column_count,
                        channel_blocks: 0..map_layout.channel_block_count,
                        values,
                        stride: column_count,
                    });
                }
            });
        (loss, gradient)
    }
}

/// Overwrites `logits` with the gradient of the mean cross-entropy, and returns the summed loss.
fn compute_loss_gradient(logits: &mut Array2<f32>, class_count: usize, labels: &[usize]) -> f64 {
    let mut loss = 0.0;
    for (mut logits, &label) in logits.slice_mut(s![.., ..class_count]).outer_iter_mut().zip(labels) {
        let max_logit = logits.fold(f64::NEG_INFINITY, |max_logit, &logit| max_logit.max(logit.into()));
        let log_sum_exp =
            max_logit + logits.fold(0.0, |sum, &logit| sum + libm::exp(f64::from(logit) - max_logit)).ln();
        loss += log_sum_exp - f64::from(logits[label]);
        for (class, logit) in logits.iter_mut().enumerate() {
            let error = libm::exp(f64::from(*logit) - log_sum_exp) - f64::from(class == label);
            // Tiny probabilities would produce subnormal numbers in the backward pass, which are slow.
            *logit = if error.abs() < 1e-12 { 0.0 } else { (error / labels.len() as f64) as f32 };
        }
    }
    loss
}

fn view_matrix(channel_blocks: &[ChannelBlock], row_count: usize) -> ArrayView2<'_, f32> {
    let values = flatten(channel_blocks);
    ArrayView2::from_shape((row_count, values.len() / row_count), values)
        .expect("`row_count` divides the number of values")
}

fn view_matrix_mut(channel_blocks: &mut [ChannelBlock], row_count: usize) -> ArrayViewMut2<'_, f32> {
    let values = flatten_mut(channel_blocks);
    ArrayViewMut2::from_shape((row_count, values.len() / row_count), values)
        .expect("`row_count` divides the number of values")
}
