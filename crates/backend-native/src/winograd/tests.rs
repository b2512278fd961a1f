//! Compares each convolution with an `f64` reference, for every GEMM kernel, on irregular shapes. Scratch
//! buffers are initialized to NaN in tests, which exposes reads of unwritten values.

use std::ops::Range;

use itertools::{iproduct, izip};
use mcctl_backend_api::Precision;
use mcctl_model::{ImageShape, Window};
use mcctl_random::RngKey;
use ndarray::{Array4, s};
use proptest::prelude::*;

use super::*;
use crate::gemm::{GemmKernel, PackedPanels, list_gemm_kernels};
use crate::simd::{ChannelBlock, LANES, count_channel_blocks};

/// Shape `[image, row, column, channel]`, or `[output, row, column, input]` for filters.
type Tensor = Array4<f32>;

impl RowSource for Tensor {
    fn read_segment(&self, segment: &RowSegment, out: &mut [ChannelBlock], stride: usize) {
        for (offset, column) in segment.columns.clone().enumerate() {
            let pixel = self.slice(s![segment.image, segment.row, column, ..]).to_slice().unwrap();
            for (index, channel_block) in segment.channel_blocks.clone().enumerate() {
                let values = pixel.chunks(LANES).nth(channel_block).unwrap();
                let out = &mut out[index * stride + offset];
                *out = ChannelBlock::default();
                out.0[..values.len()].copy_from_slice(values);
            }
        }
    }
}

fn generate_random_tensor(seed: u64, shape: [usize; 4]) -> Tensor {
    let mut counters = 0..;
    Tensor::from_shape_simple_fn(shape, || RngKey(seed).uniform_signed(counters.next().unwrap()) as f32)
}

fn get_image_shape(maps: &Tensor) -> ImageShape {
    let (_, height, width, channel_count) = maps.dim();
    ImageShape { height, width, channel_count }
}

/// Returns the channel block index and lane of a filter weight in [`FilterView`].
fn get_weight_index(
    input_channel_count: usize,
    (output_channel, row, column, input_channel): (usize, usize, usize, usize),
) -> (usize, usize) {
    (
        output_channel / LANES * FilterView::get_panel_length(input_channel_count)
            + input_channel * TAP_COUNT
            + row * 3
            + column,
        output_channel % LANES,
    )
}

fn pack_filters(filters: &Tensor, pack: impl Fn(FilterView) -> PackedPanels) -> PackedPanels {
    let (output_channel_count, _, _, input_channel_count) = filters.dim();
    let mut values = vec![
        ChannelBlock::default();
        count_channel_blocks(output_channel_count)
            * FilterView::get_panel_length(input_channel_count)
    ];
    for (index, &weight) in filters.indexed_iter() {
        let (channel_block, lane) = get_weight_index(input_channel_count, index);
        values[channel_block].0[lane] = weight;
    }
    pack(FilterView { values: &values, input_channel_count, output_channel_count })
}

fn run_convolution(
    filters: &PackedPanels,
    input: &Tensor,
    output_channel_count: usize,
    window: &Window,
    images: Range<usize>,
) -> Tensor {
    let mut actual = Tensor::from_elem(
        [images.len(), window.rows.len(), window.columns.len(), output_channel_count],
        f32::NAN,
    );
    let input_window = Window {
        rows: window.rows.start - 1..window.rows.end + 1,
        columns: window.columns.start - 1..window.columns.end + 1,
    };
    convolve(
        filters,
        (input_window.clip_to(get_image_shape(input)), window),
        images.clone(),
        input,
        &mut |strip| {
            for (row, column) in iproduct!(strip.rows.clone(), 0..strip.column_count) {
                let pixel =
                    actual.slice_mut(s![strip.image - images.start, row, column, ..]).into_slice().unwrap();
                for channel_block in strip.channel_blocks.clone() {
                    let out = pixel.chunks_mut(LANES).nth(channel_block).unwrap();
                    let (values, padding) = strip.get_row(row, channel_block)[column].0.split_at(out.len());
                    out.copy_from_slice(values);
                    assert!(padding.iter().all(|&value| value == 0.0), "padding must remain 0");
                }
            }
        },
    );
    actual
}

/// Returns the convolution's output, input gradient and filter gradient.
fn compute_reference(input: &Tensor, filters: &Tensor, gradient: &Tensor) -> [Array4<f64>; 3] {
    let (image_count, height, width, _) = input.dim();
    let [input, filters, gradient] = [input, filters, gradient].map(|tensor| tensor.mapv(f64::from));
    let [mut output, mut input_gradient, mut filter_gradient] =
        [&gradient, &input, &filters].map(|tensor| Array4::zeros(tensor.dim()));
    for (image, row, column, filter_row, filter_column) in
        iproduct!(0..image_count, 0..height, 0..width, 0..3, 0..3)
    {
        let (input_row, input_column) =
            ((row + filter_row).wrapping_sub(1), (column + filter_column).wrapping_sub(1));
        if input_row >= height || input_column >= width {
            continue;
        }
        let (input_pixel, output_pixel) =
            (s![image, input_row, input_column, ..], s![image, row, column, ..]);
        let tap = s![.., filter_row, filter_column, ..];
        let (tap_weights, mut tap_gradients) = (filters.slice(tap), filter_gradient.slice_mut(tap));
        let values = input.slice(input_pixel).to_slice().unwrap();
        let value_gradients = input_gradient.slice_mut(input_pixel).into_slice().unwrap();
        for (sum, &gradient, weights, weight_gradients) in izip!(
            output.slice_mut(output_pixel),
            gradient.slice(output_pixel),
            tap_weights.outer_iter(),
            tap_gradients.outer_iter_mut()
        ) {
            let (weights, weight_gradients) =
                (weights.to_slice().unwrap(), weight_gradients.into_slice().unwrap());
            for (value, weight, value_gradient, weight_gradient) in
                izip!(values, weights, &mut *value_gradients, weight_gradients)
            {
                *sum += weight * value;
                *value_gradient += weight * gradient;
                *weight_gradient += value * gradient;
            }
        }
    }
    [output, input_gradient, filter_gradient]
}

/// Returns the RMS error, relative to the standard deviation of a sum of `term_count` random products.
fn compute_rms_error(actual: &Tensor, expected: ndarray::ArrayView4<f64>, term_count: usize) -> f64 {
    ((actual.mapv(f64::from) - expected).pow2().mean().unwrap() / term_count as f64).sqrt() * 3.0
}

fn get_tolerance(gemm_kernel: GemmKernel) -> f64 {
    match gemm_kernel.precision() {
        Precision::I16 => 1.5e-3,
        Precision::Bf16 => 1e-4,
        _ => 3e-6,
    }
}

fn assert_matches_reference(
    image_count: usize,
    [height, width]: [usize; 2],
    [input_channel_count, output_channel_count]: [usize; 2],
    crop: [usize; 4],
) {
    let (input, filters) = (
        generate_random_tensor(1, [image_count, height, width, input_channel_count]),
        generate_random_tensor(2, [output_channel_count, 3, 3, input_channel_count]),
    );
    let gradient = generate_random_tensor(3, [image_count, height, width, output_channel_count]);
    let [expected_output, expected_input_gradient, expected_filter_gradient] =
        compute_reference(&input, &filters, &gradient);
    let crop_axis = |size: usize, [start, length]: [usize; 2]| {
        (start % size) as isize..(start % size + 1 + length).min(size) as isize
    };
    let (full_window, window) = (
        Window::full(get_image_shape(&input)),
        Window { rows: crop_axis(height, [crop[0], crop[1]]), columns: crop_axis(width, [crop[2], crop[3]]) },
    );
    for gemm_kernel in list_gemm_kernels() {
        let (forward_filters, backward_filters) = (
            pack_filters(&filters, |view| view.pack_forward(gemm_kernel)),
            pack_filters(&filters, |view| view.pack_backward(gemm_kernel)),
        );
        let actual =
            run_convolution(&forward_filters, &input, output_channel_count, &full_window, 0..image_count);
        assert_eq!(
            run_convolution(
                &forward_filters,
                &input,
                output_channel_count,
                &full_window,
                image_count - 1..image_count
            ),
            actual.slice(s![-1.., .., .., ..])
        );

        let (mut packed_gradient, mut bias_gradient) = (
            vec![
                ChannelBlock::default();
                count_channel_blocks(output_channel_count)
                    * FilterView::get_panel_length(input_channel_count)
            ],
            vec![ChannelBlock::default(); count_channel_blocks(output_channel_count)],
        );
        compute_filter_gradient(
            gemm_kernel,
            (get_image_shape(&gradient), input_channel_count, image_count),
            [&input, &gradient],
            &mut packed_gradient,
            &mut bias_gradient,
        );
        let actual_filter_gradient = Tensor::from_shape_fn(filters.dim(), |index| {
            std::mem::take(
                &mut packed_gradient[get_weight_index(input_channel_count, index).0].0
                    [get_weight_index(input_channel_count, index).1],
            )
        });
        assert!(packed_gradient.iter().all(ChannelBlock::is_zero), "padding must remain 0");
        for (output_channel, &sum) in
            crate::simd::flatten(&bias_gradient)[..output_channel_count].iter().enumerate()
        {
            assert!((sum - gradient.slice(s![.., .., .., output_channel]).sum()).abs() < 1e-3);
        }
        let expected_crop = expected_output.slice(s![.., window.rows.clone(), window.columns.clone(), ..]);
        let rms_errors = [
            compute_rms_error(&actual, expected_output.view(), TAP_COUNT * input_channel_count),
            compute_rms_error(
                &run_convolution(&forward_filters, &input, output_channel_count, &window, 0..image_count),
                expected_crop,
                TAP_COUNT * input_channel_count,
            ),
            compute_rms_error(
                &run_convolution(
                    &backward_filters,
                    &gradient,
                    input_channel_count,
                    &full_window,
                    0..image_count,
                ),
                expected_input_gradient.view(),
                TAP_COUNT * output_channel_count,
            ),
            compute_rms_error(
                &actual_filter_gradient,
                expected_filter_gradient.view(),
                image_count * height * width,
            ),
        ];
        assert!(
            rms_errors.iter().all(|&error| error < get_tolerance(gemm_kernel)),
            "{gemm_kernel}: {rms_errors:?}"
        );
    }
}

proptest! {
    #![proptest_config(crate::tests::create_proptest_config(40))]

    #[test]
    fn convolutions_and_gradients_match_reference(
        image_count in 1..4usize,
        sizes in [1..12usize, 1..12usize],
        channel_counts in [1..90usize, 1..90usize],
        crop in [0..12usize, 0..12, 0..12, 0..12],
    ) {
        assert_matches_reference(image_count, sizes, channel_counts, crop);
    }
}

#[test]
fn many_chunks_and_wide_maps_match_reference() {
    assert_matches_reference(70, [9, 7], [3, 17], [1, 5, 0, 2]);
    assert_matches_reference(1, [6, 530], [2, 3], [0, 1, 7, 300]);
    assert_matches_reference(2, [4, 4], [256, 20], [0, 3, 0, 3]);
}

#[test]
fn output_whose_inputs_are_all_zero_is_exactly_zero() {
    let filters = generate_random_tensor(2, [5, 3, 3, 20]);
    let packed_filters = Vec::from_iter(
        list_gemm_kernels()
            .into_iter()
            .map(|gemm_kernel| pack_filters(&filters, |view| view.pack_forward(gemm_kernel))),
    );
    for (filters, row, column) in iproduct!(&packed_filters, 0..7, 0..6) {
        let mut input = generate_random_tensor(1, [1, 7, 6, 20]);
        input
            .slice_mut(s![.., row.max(1) - 1..7.min(row + 2), column.max(1) - 1..6.min(column + 2), ..])
            .fill(0.0);
        let actual = run_convolution(filters, &input, 5, &Window::full(get_image_shape(&input)), 0..1);
        assert!(actual.slice(s![0, row, column, ..]).iter().all(|&value| value == 0.0));
        assert!(actual.iter().filter(|&&value| value == 0.0).count() <= 4 * 5);
    }
}
