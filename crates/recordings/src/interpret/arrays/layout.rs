//! Converts an array or a cell array into one `[trial, neuron]` matrix per stimulus.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::element::try_with_capacity;
use ndarray::{Array2, ArrayD, ArrayView1, ArrayViewD, Ix2, IxDyn, ShapeBuilder, Slice, s};

use super::axis_inference::{self, ArrayContext, describe_shape, is_bin_time_vector};
use super::label_grid::LabelGrid;
use super::source::{Value, Variable, VariableKind, is_vector};
use crate::interpret::{spikes, time_bins};
use crate::limits::{check_dimensions, check_memory, check_value_count};
use crate::names::{self, Role, infer_role};
use crate::options::Axis::{self, Neuron, Stimulus, Time, Trial};
use crate::options::{Flag, Quantity};

/// The side length of the blocks in which an array is transposed.
const TILE_SIZE: usize = 32;

/// A response array after its time axis is reduced and its axes are reordered.
pub struct Layout {
    /// One matrix per stimulus, or a single matrix of all trials if there is no stimulus axis.
    pub matrices: Vec<Array2<f64>>,
    pub axes: Vec<Axis>,
    /// The axes that labels apply to: the stimulus axes, or else the trial axis.
    pub grid: LabelGrid,
    /// For example, `8 stimuli x 20 trials x 50 neurons`.
    pub description: String,
    pub reduction: TimeReduction,
}

/// How the time axis is reduced to one value per response.
#[derive(Clone)]
pub enum TimeReduction {
    None,
    /// The sum of the bins in `range`, or their mean if `is_rate`. `flag` selected the range.
    Bins {
        range: Range<usize>,
        is_rate: bool,
        flag: Flag,
    },
    /// The number of spike times in this window, in the file's clock ticks.
    Spikes((f64, f64)),
}

/// Loads the array of `array_context`, resolves its axes and splits it by stimulus.
pub fn read_layout(array_context: &mut ArrayContext) -> Result<Layout> {
    let (variable, options) = (array_context.variable, array_context.options);
    if variable.kind == VariableKind::Arrays {
        let Value::Cells(cell_elements) = array_context.source.load_variable(&variable.name)? else {
            bail!("expected a cell array")
        };
        let cell_elements: Vec<_> = cell_elements.into_iter().map(Value::into_numbers).try_collect()?;
        if cell_elements.iter().all(|element| is_vector(element.shape())) {
            let spike_trains = cell_elements
                .iter()
                .filter_map(|element| element.as_slice_memory_order())
                .map(ndarray::aview1);
            let has_spike_times = variable.is_spike_time() || spikes::are_spike_trains(spike_trains.clone());
            if options.is_quantity(Quantity::SpikeTimes, has_spike_times) {
                return count_cell_array_spikes(array_context, &spike_trains.collect_vec());
            }
            ensure!(
                is_vector(&variable.shape),
                "the variable is a multidimensional cell array of vectors; save one array, or a cell with \
                 a trials-by-neurons matrix for each stimulus, or pass `--values spike-times` if they are \
                 spike times"
            );
        }
        let mut layout = read_cell_array_layout(array_context, cell_elements)?;
        if layout.grid.element_count() == variable.shape.iter().product::<usize>()
            && !is_vector(&variable.shape)
        {
            let is_column_major = array_context.source.is_matlab();
            layout.grid =
                LabelGrid { shape: variable.shape.clone(), dimension_names: Vec::new(), is_column_major };
        }
        return Ok(layout);
    }
    if variable.kind != VariableKind::Numbers {
        // Loading fails with an error that includes the variable's actual type.
        array_context.source.load_variable(&variable.name)?.into_numbers()?;
    }
    let axes = axis_inference::resolve_axes(array_context, &variable.shape, &options.axes, &[])?;
    check_shape(&variable.shape, &axes)?;
    let directly_loaded_matrices = if axes == [Stimulus, Trial, Neuron] {
        array_context.source.load_matrices(&variable.name)?
    } else {
        None
    };
    let (matrices, reduction) = match directly_loaded_matrices {
        Some(matrices) => (matrices, TimeReduction::None),
        None => {
            // Without a time axis to sum, the values are copied once into their final order.
            check_memory(&variable.shape, 2 - usize::from(axes.contains(&Time)))?;
            let values = array_context.source.load_variable(&variable.name)?.into_numbers()?;
            let reduction =
                select_time_reduction(array_context, &variable.shape, &axes, std::slice::from_ref(&values))?;
            let (values, remaining_axes) = reduce_time_axis(values, &axes, &reduction)?;
            (split_by_stimulus(values, &remaining_axes)?, reduction)
        }
    };
    Ok(Layout::new(matrices, &variable.shape, &variable.dimension_names, axes, reduction))
}

impl Layout {
    fn new(
        matrices: Vec<Array2<f64>>,
        shape: &[usize],
        dimensions: &[String],
        axes: Vec<Axis>,
        reduction: TimeReduction,
    ) -> Self {
        let labeled_axis = if axes.contains(&Stimulus) { Stimulus } else { Trial };
        let labeled_axis_indices = axes.iter().positions(|&axis| axis == labeled_axis).collect_vec();
        let grid = LabelGrid {
            shape: labeled_axis_indices
                .iter()
                .map(|&index| shape.get(index).map_or(1, |&length| length))
                .collect(),
            dimension_names: labeled_axis_indices
                .iter()
                .filter_map(|&index| dimensions.get(index).cloned())
                .collect(),
            is_column_major: false,
        };
        let reduction_description = match &reduction {
            TimeReduction::None => String::new(),
            TimeReduction::Bins { range, .. } => format!(", over bins {}:{}", range.start, range.end),
            TimeReduction::Spikes(_) => ", counting the spike times in --window".to_owned(),
        };
        Self {
            matrices,
            grid,
            description: format!("{}{reduction_description}", describe_shape(shape, &axes)),
            axes,
            reduction,
        }
    }
}

/// Returns whether the values are rates, according to `--values`, the variable's unit or its name.
pub fn has_rate_values(array_context: &ArrayContext) -> bool {
    let variable = array_context.variable;
    let is_count = |name: &str| infer_role(name) == Some(Role::Count) && !names::is_rate(name);
    let has_rate_name =
        !is_count(variable.base_name()) && variable.name.split(['/', '.']).any(names::is_rate);
    array_context.options.is_quantity(
        Quantity::Rates,
        names::is_rate(&variable.unit) || has_rate_name && !is_count(&variable.unit),
    )
}

fn check_shape(shape: &[usize], axes: &[Axis]) -> Result<()> {
    check_value_count(shape)?;
    ensure!(!shape.contains(&0), "the array is empty");
    let get_axis_length = |expected_axis| {
        shape.iter().zip(axes).filter(|&(_, &axis)| axis == expected_axis).map(|pair| pair.0).product()
    };
    check_dimensions(
        get_axis_length(Stimulus),
        get_axis_length(Stimulus) * get_axis_length(Trial),
        get_axis_length(Neuron),
    )
}

/// Returns `--window` converted to the clock ticks of `times`.
fn convert_window_to_ticks(
    array_context: &ArrayContext,
    times: impl Iterator<Item = f64> + Clone,
) -> Result<(f64, f64)> {
    let clock_rate =
        array_context.options.clock_rate.unwrap_or_else(|| array_context.variable.get_clock_rate());
    let (start, end) = spikes::require_window(
        array_context.variable.base_name(),
        times.map(|time| time / clock_rate),
        array_context.options,
    )?;
    Ok((start * clock_rate, end * clock_rate))
}

/// Selects how to reduce the time axis. `subarrays` together contain all values of an array of `shape`.
fn select_time_reduction(
    array_context: &mut ArrayContext,
    shape: &[usize],
    axes: &[Axis],
    subarrays: &[ArrayD<f64>],
) -> Result<TimeReduction> {
    let Some(time_axis) = axes.iter().position(|&axis| axis == Time) else { return Ok(TimeReduction::None) };
    let (options, bin_count) = (array_context.options, shape.get(time_axis).map_or(1, |&length| length));
    let are_spike_trains = || match subarrays {
        [values] if values.ndim() == shape.len() && time_axis < shape.len() => {
            spikes::are_spike_trains(values.lanes(ndarray::Axis(time_axis)).into_iter())
        }
        _ => false,
    };
    if options.is_quantity(Quantity::SpikeTimes, array_context.variable.is_spike_time() || are_spike_trains())
    {
        return convert_window_to_ticks(array_context, subarrays.iter().flatten().copied())
            .map(TimeReduction::Spikes);
    }
    let mut load_bin_times = |is_end: bool| {
        let is_bin_times = |sibling: &&&Variable| {
            is_bin_time_vector(sibling, bin_count)
                && sibling.base_name().to_lowercase().ends_with("end") == is_end
        };
        let Some(sibling) = array_context.siblings.iter().find(is_bin_times) else { return anyhow::Ok(None) };
        let times = array_context.source.load_variable(&sibling.name)?.into_numbers()?;
        Ok(Some(times.iter().map(|time| time / sibling.get_clock_rate()).collect_vec()))
    };
    let (bin_start_times, bin_end_times) = (load_bin_times(false)?, load_bin_times(true)?);
    let (range, flag) = time_bins::select_bins(bin_count, bin_start_times.as_deref(), options)?;
    if let Some((bin_start_times, bin_end_times)) = bin_start_times.zip(bin_end_times) {
        ensure!(
            range
                .clone()
                .tuple_windows()
                .all(|(bin, next_bin)| bin_end_times[bin]
                    <= bin_start_times[next_bin] + spikes::TIME_TOLERANCE),
            "the time bins overlap, so their sum would count spikes twice; select one with --bins START:END"
        );
    }
    Ok(TimeReduction::Bins { range, is_rate: has_rate_values(array_context), flag })
}

fn count_spikes_in_window(times: ArrayView1<f64>, window: (f64, f64)) -> f64 {
    spikes::trim_padding(times).iter().filter(|&&time| spikes::is_in_window(time, window)).count() as f64
}

/// Applies `reduction` to the time axis. Returns the reduced array and its remaining axes.
fn reduce_time_axis(
    mut array: ArrayD<f64>,
    axes: &[Axis],
    reduction: &TimeReduction,
) -> Result<(ArrayD<f64>, Vec<Axis>)> {
    ensure!(
        array.ndim() <= axes.len(),
        "the array has {} axes, but --axes names {}",
        array.ndim(),
        axes.len()
    );
    while array.ndim() < axes.len() {
        array.insert_axis_inplace(ndarray::Axis(array.ndim()));
    }
    let remaining_axes = axes.iter().copied().filter(|&axis| axis != Time).collect();
    let reduced_array = match (axes.iter().position(|&axis| axis == Time).map(ndarray::Axis), reduction) {
        (None, _) | (_, TimeReduction::None) => array,
        (Some(time_axis), TimeReduction::Spikes(window)) => {
            array.map_axis(time_axis, |times| count_spikes_in_window(times, *window))
        }
        (Some(time_axis), TimeReduction::Bins { range, is_rate, .. }) => {
            let bin_count = array.len_of(time_axis);
            ensure!(
                range.end <= bin_count,
                "trials differ in length, and one has only {bin_count} time bins; select bins that every \
                 trial has with --bins START:END"
            );
            let bins = array.slice_axis(time_axis, Slice::from(range.clone()));
            let sums = bins.sum_axis(time_axis);
            if sums.iter().any(|sum| sum.is_nan()) {
                bins.lanes(time_axis).into_iter().try_for_each(time_bins::check_no_nan_padding)?;
            }
            if *is_rate { sums / range.len() as f64 } else { sums }
        }
    };
    Ok((reduced_array, remaining_axes))
}

/// Splits `array` into one `[trial, neuron]` matrix per stimulus. `axes` must not contain `Time`.
fn split_by_stimulus(mut array: ArrayD<f64>, axes: &[Axis]) -> Result<Vec<Array2<f64>>> {
    let mut axes = axes.to_vec();
    if !axes.contains(&Neuron) {
        axes.push(Neuron);
    }
    while array.ndim() < axes.len() {
        array.insert_axis_inplace(ndarray::Axis(array.ndim()));
    }
    let array = array.permuted_axes((0..axes.len()).sorted_by_key(|&index| axes[index]).collect_vec());
    if array.ndim() == 2 {
        return Ok(vec![array.into_dimensionality()?]);
    }
    let mut views = vec![array.view()];
    for _ in 2..array.ndim() {
        views = views.into_iter().flat_map(ArrayViewD::into_outer_iter).collect();
    }
    let views: Vec<_> = views.into_iter().map(ArrayViewD::into_dimensionality::<Ix2>).try_collect()?;
    let mut matrices = views.iter().map(|view| Array2::zeros(view.dim())).collect_vec();
    // Copy one tile of every stimulus at a time, for cache locality with any axis order.
    let (trial_count, neuron_count) = views[0].dim();
    for (trial, neuron) in
        (0..trial_count).step_by(TILE_SIZE).cartesian_product((0..neuron_count).step_by(TILE_SIZE))
    {
        let tile =
            s![trial..trial_count.min(trial + TILE_SIZE), neuron..neuron_count.min(neuron + TILE_SIZE)];
        matrices
            .iter_mut()
            .zip(&views)
            .for_each(|(matrix, view)| matrix.slice_mut(tile).assign(&view.slice(tile)));
    }
    Ok(matrices)
}

/// Counts the spike times in each element of a cell array, whose axes become those of the recording.
fn count_cell_array_spikes(
    array_context: &mut ArrayContext,
    spike_trains: &[ArrayView1<f64>],
) -> Result<Layout> {
    let (variable, options) = (array_context.variable, array_context.options);
    let shape = if is_vector(&variable.shape) { vec![spike_trains.len()] } else { variable.shape.clone() };
    let specified_axes = options.axes.iter().copied().filter(|&axis| axis != Time).collect_vec();
    ensure!(
        !specified_axes.is_empty(),
        "the {} cells contain spike times; specify the axes of the cell array, as in `--axes {}`, and \
         count them with --window START:END, in seconds from each trial's start",
        shape.iter().join(" x "),
        ["trial", "trial,neuron", "stimulus,trial,neuron"][shape.len().clamp(1, 3) - 1]
    );
    let axes = axis_inference::resolve_axes(array_context, &shape, &specified_axes, &[])?;
    check_shape(&shape, &axes)?;
    let window = convert_window_to_ticks(array_context, spike_trains.iter().flatten().copied())?;
    let flat_spike_counts =
        spike_trains.iter().map(|train| count_spikes_in_window(train.view(), window)).collect();
    let spike_counts =
        ArrayD::from_shape_vec(IxDyn(&shape).set_f(array_context.source.is_matlab()), flat_spike_counts)?;
    Ok(Layout::new(split_by_stimulus(spike_counts, &axes)?, &shape, &[], axes, TimeReduction::Spikes(window)))
}

/// Builds a layout in which `cell_elements` form the first axis. They may differ in trial count or bin count.
pub fn read_cell_array_layout(
    array_context: &mut ArrayContext,
    mut cell_elements: Vec<ArrayD<f64>>,
) -> Result<Layout> {
    let mut specified_axes = array_context.options.axes.clone();
    if specified_axes.len() < 3 && cell_elements.iter().all(|element| is_vector(element.shape())) {
        cell_elements = cell_elements.into_iter().map(|element| element.into_flat().into_dyn()).collect();
    } else if specified_axes.len() == 2 && !specified_axes.contains(&Stimulus) {
        specified_axes.insert(0, if specified_axes.contains(&Trial) { Stimulus } else { Trial });
    }
    let element_rank = cell_elements.iter().map(ArrayD::ndim).max().context("the cell array is empty")?;
    let get_length_range = |index: usize| {
        let nonempty_elements = cell_elements.iter().filter(|element| !element.is_empty());
        let lengths = nonempty_elements.map(|element| element.shape().get(index).map_or(1, |&length| length));
        lengths.minmax().into_option().unwrap_or_default()
    };
    let (min_shape, mut shape): (Vec<_>, Vec<_>) = [(cell_elements.len(), cell_elements.len())]
        .into_iter()
        .chain((0..element_rank).map(get_length_range))
        .unzip();
    let ragged_axes = (0..shape.len()).filter(|&index| min_shape[index] < shape[index]).collect_vec();
    let axes = axis_inference::resolve_axes(array_context, &shape, &specified_axes, &ragged_axes)?;
    ensure!(
        ragged_axes.iter().all(|&index| [Trial, Time].contains(&axes[index])),
        "the cells differ in length along an axis other than `trial` or `time`; correct --axes, which \
         lists the cell array's axis first"
    );
    let reduction = select_time_reduction(array_context, &shape, &axes, &cell_elements)?;
    if let (Some(&time_axis), TimeReduction::Bins { range, .. }) =
        (ragged_axes.iter().find(|&&index| axes[index] == Time), &reduction)
    {
        let (min_bin_count, max_bin_count) = (min_shape[time_axis], shape[time_axis]);
        ensure!(
            range.end <= min_bin_count,
            "trials have from {min_bin_count} to {max_bin_count} time bins, which would inflate variance; \
             select bins common to all trials, as in `--bins 0:{min_bin_count}`"
        );
    }
    let mut layout = Layout::new(Vec::new(), &shape, &[], axes.clone(), reduction.clone());
    let ragged_suffix = if ragged_axes.iter().any(|&index| axes[index] == Trial) {
        ", with fewer trials in some arrays"
    } else {
        ""
    };
    layout.description =
        format!("{}, from {} arrays{ragged_suffix}", layout.description, cell_elements.len());

    shape.resize(axes.len(), 1);
    let is_retained = |index: usize| index == 0 || axes[index] != Time;
    let (shape, stacked_axes): (Vec<_>, Vec<_>) =
        (0..axes.len()).filter(|&index| is_retained(index)).map(|index| (shape[index], axes[index])).unzip();
    let reduce_element = |element: ArrayD<f64>| match element.is_empty() {
        true => anyhow::Ok(None),
        false => Ok(Some(reduce_time_axis(element, &axes[1..], &reduction)?.0)),
    };
    let reduced_elements = cell_elements.into_iter().map(reduce_element);
    if axes.iter().positions(|&axis| axis == Stimulus).eq([0]) {
        check_shape(&shape[1..], &stacked_axes[1..])?;
        let neuron_count =
            stacked_axes.iter().position(|&axis| axis == Neuron).map_or(1, |index| shape[index]);
        check_dimensions(shape[0], 1, neuron_count)?;
        let split_element = |element: Result<Option<_>>| match element? {
            Some(element) => split_by_stimulus(element, &stacked_axes[1..]),
            None => Ok(vec![Array2::zeros((0, neuron_count))]),
        };
        layout.matrices = reduced_elements.map(split_element).flatten_ok().try_collect()?;
        return Ok(layout);
    }
    check_shape(&shape, &stacked_axes)?;
    let mut values = try_with_capacity(shape.iter().product())?;
    values.resize(shape.iter().product(), f64::NAN);
    let mut stacked_array = ArrayD::from_shape_vec(shape, values)?;
    for (mut destination, element) in stacked_array.outer_iter_mut().zip(reduced_elements) {
        if let Some(element) = element? {
            destination.slice_each_axis_mut(|axis| Slice::from(..element.len_of(axis.axis))).assign(&element);
        }
    }
    let (stacked_array, remaining_axes) = reduce_time_axis(stacked_array, &stacked_axes, &reduction)?;
    layout.matrices = split_by_stimulus(stacked_array, &remaining_axes)?;
    Ok(layout)
}
