//! Determines the type of each array axis: from `--axes`, from the file's dimension names, or from the
//! default order if nothing in the file contradicts it.

use std::cmp::Reverse;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::table::normalize_name;

use super::source::{ArraySource, Variable, VariableKind, format_variables};
use crate::interpret::spikes::SPIKE_COUNTING_HINT;
use crate::labels::{Labels, format_quoted_list};
use crate::names::{self, Role, infer_role};
use crate::options::Axis::{self, Neuron, Stimulus, Time, Trial};
use crate::options::{Options, is_by_or_ignored_column};

/// The maximum axis count for which axis orders are enumerated.
const MAX_AXIS_COUNT: usize = 6;
const MAX_SUGGESTIONS: usize = 4;
/// Numeric labels with fewer repeats than this, on average, may be a parameter of distinct stimuli.
const MIN_LABEL_REPEATS: usize = 5;

/// A response array, with the file and the options that are needed to interpret it.
pub struct ArrayContext<'a> {
    pub source: &'a mut dyn ArraySource,
    pub variable: &'a Variable,
    /// The file's other variables.
    pub siblings: &'a [&'a Variable],
    pub options: &'a Options,
}

/// The constraints on the axis types that a file's metadata implies.
struct AxisConstraints {
    /// The allowed types of each axis.
    allowed_axes: Vec<Vec<Axis>>,
    /// Whether some axis must be time.
    requires_time_axis: bool,
    /// The source of each constraint, for error messages.
    reasons: Vec<String>,
}

/// Returns the type of each axis of `shape`. `specified_axes` is empty unless the user specified them.
/// `ragged_axes` are the axes along which the elements of a cell array differ in length.
pub fn resolve_axes(
    array_context: &mut ArrayContext,
    shape: &[usize],
    specified_axes: &[Axis],
    ragged_axes: &[usize],
) -> Result<Vec<Axis>> {
    let (variable, options, shape_text) =
        (array_context.variable, array_context.options, shape.iter().join(" x "));
    let declared_constraints = infer_constraints_from_dimension_names(variable, shape, options);
    if !specified_axes.is_empty() {
        let allows_trailing_axes = array_context.source.is_matlab() || variable.kind == VariableKind::Arrays;
        let has_valid_rank =
            specified_axes.len() == shape.len() || allows_trailing_axes && specified_axes.len() > shape.len();
        ensure!(
            has_valid_rank,
            "the array's shape is {shape_text}, but --axes names {} axes",
            specified_axes.len()
        );
        ensure!(
            specified_axes.iter().filter(|&&axis| axis != Stimulus).all_unique(),
            "--axes may repeat only `stimulus`"
        );
        ensure!(specified_axes.contains(&Trial), "--axes must include a `trial` axis");
        if let Some([declared_axes]) =
            declared_constraints.map(|constraints| constraints.list_valid_orders(options, shape)).as_deref()
        {
            ensure!(
                declared_axes == specified_axes
                    || !declared_axes.iter().sorted().eq(specified_axes.iter().sorted()),
                "--axes contradicts the file, whose dimensions are {}; omit --axes",
                format_quoted_list(&variable.dimension_names)
            );
        }
        return Ok(specified_axes.to_vec());
    }
    ensure!(
        shape.len() > 1,
        "the array is one-dimensional; for one neuron's counts by trial pass `--axes trial`, and {}",
        SPIKE_COUNTING_HINT
    );
    let has_declared_dimensions = declared_constraints.is_some();
    let mut constraints =
        declared_constraints.map_or_else(|| infer_constraints_from_siblings(array_context, shape), Ok)?;
    for &axis_index in ragged_axes {
        constraints.allowed_axes[axis_index].retain(|allowed| [Trial, Time].contains(allowed));
        constraints.reasons.push("the cells differ in size".into());
    }
    let default_axes = [Stimulus, Trial, Neuron].get(3usize.wrapping_sub(shape.len())..).unwrap_or_default();
    let allows_default = !default_axes.is_empty()
        && !constraints.requires_time_axis
        && default_axes.iter().zip(&constraints.allowed_axes).all(|(axis, allowed)| allowed.contains(axis));
    let mut axis_orders = constraints.list_valid_orders(options, shape);
    // Named dimensions can be in any order, so an unrecognized name does not imply the default.
    let has_unknown_name = |(index, name): (usize, &String)| {
        !constraints.is_axis_determined(index) && !names::is_placeholder(name)
    };
    let is_ambiguous = has_declared_dimensions
        && axis_orders.len() > 1
        && variable.dimension_names.iter().enumerate().any(has_unknown_name);
    if allows_default && !is_ambiguous {
        return Ok(default_axes.to_vec());
    }
    // Time is usually the longest axis, so that order is suggested first.
    axis_orders.sort_by_key(|axes| {
        axes.iter().position(|&axis| axis == Time).map(|time_axis| Reverse(shape[time_axis]))
    });
    if let [order] = &axis_orders[..]
        && (has_declared_dimensions || order.contains(&Time) && options.has_time_range())
    {
        return Ok(order.clone());
    }
    let reasons_text = constraints.reasons.iter().unique().map(|reason| format!(", and {reason}")).join("");
    let format_suggestion =
        |axes: &Vec<Axis>| format!("`--axes {}` for {}", format_axes(axes), describe_shape(shape, axes));
    match axis_orders.len() {
        1..=MAX_SUGGESTIONS => {
            // Sibling variables are only a heuristic, so the default order may still be correct.
            if !has_declared_dimensions && ragged_axes.is_empty() && !default_axes.is_empty() {
                axis_orders.push(default_axes.to_vec());
            }
            bail!(
                "the array's shape is {shape_text}{reasons_text}; pass {}",
                axis_orders.iter().map(format_suggestion).unique().join(", or ")
            )
        }
        _ => bail!(
            "the array's shape is {shape_text}{reasons_text}; name each axis in order with --axes, as \
             `stimulus`, `trial`, `neuron` or `time` (which is summed)"
        ),
    }
}

/// Formats `axes` as the value of `--axes`.
pub fn format_axes(axes: &[Axis]) -> String {
    axes.iter().map(|axis| format!("{axis:?}").to_lowercase()).join(",")
}

/// Formats a shape with its axes, as in `8 stimuli x 20 trials x 50 neurons`.
pub fn describe_shape(shape: &[usize], axes: &[Axis]) -> String {
    let describe_axis = |(&length, axis): (&usize, &Axis)| {
        let [singular, plural] = match axis {
            Stimulus => ["stimulus", "stimuli"],
            Trial => ["trial", "trials"],
            Neuron => ["neuron", "neurons"],
            Time => ["time bin", "time bins"],
        };
        format!("{length} {}", if length == 1 { singular } else { plural })
    };
    shape.iter().chain(std::iter::repeat(&1)).zip(axes).map(describe_axis).join(" x ")
}

impl AxisConstraints {
    fn new(axis_count: usize) -> Self {
        Self {
            allowed_axes: vec![vec![Stimulus, Trial, Neuron, Time]; axis_count],
            requires_time_axis: false,
            reasons: Vec::new(),
        }
    }

    fn is_axis_determined(&self, index: usize) -> bool {
        self.allowed_axes[index].len() == 1
    }

    /// Sets the type of the axis at `index` to `axis`, unless an earlier constraint has determined it.
    fn assign_axis(&mut self, index: usize, axis: Axis, reason: String) {
        if !self.is_axis_determined(index) {
            self.allowed_axes[index] = vec![axis];
            self.reasons.push(reason);
        }
    }

    /// Marks the axis at `index` as trials with per-trial stimulus labels, which excludes a stimulus axis.
    fn assign_labeled_trials(&mut self, index: usize, reason: String) {
        if !self.is_axis_determined(index) {
            self.allowed_axes.iter_mut().for_each(|allowed| allowed.retain(|&axis| axis != Stimulus));
            self.assign_axis(index, Trial, format!("{reason} with repeated labels"));
        }
    }

    /// Returns the axis orders that satisfy the constraints: only those with a neuron axis, if there are any.
    fn list_valid_orders(&self, options: &Options, shape: &[usize]) -> Vec<Vec<Axis>> {
        if shape.len() > MAX_AXIS_COUNT {
            return Vec::new();
        }
        let is_valid = |axes: &Vec<Axis>| {
            let time_axis = axes.iter().position(|&axis| axis == Time);
            let undetermined_stimulus_axes =
                (0..axes.len()).filter(|&index| axes[index] == Stimulus && !self.is_axis_determined(index));
            let contains_bin_range = |time_axis: usize| {
                self.is_axis_determined(time_axis)
                    || options.bins.is_none_or(|(_, end)| end <= shape[time_axis])
            };
            axes.contains(&Trial)
                && axes.iter().filter(|&&axis| axis != Stimulus).all_unique()
                && undetermined_stimulus_axes.count() <= 1
                && time_axis.map_or(!self.requires_time_axis, contains_bin_range)
        };
        let all_orders =
            self.allowed_axes.iter().map(|allowed| allowed.iter().copied()).multi_cartesian_product();
        let (orders_with_neuron_axis, orders_without_neuron_axis): (Vec<_>, Vec<_>) =
            all_orders.filter(is_valid).partition(|axes| axes.contains(&Neuron));
        if orders_with_neuron_axis.is_empty() { orders_without_neuron_axis } else { orders_with_neuron_axis }
    }
}

/// Derives constraints from the dimension names. Returns `None` if all are absent or placeholders.
fn infer_constraints_from_dimension_names(
    variable: &Variable,
    shape: &[usize],
    options: &Options,
) -> Option<AxisConstraints> {
    let dimension_names =
        Some(&variable.dimension_names).filter(|dimension_names| dimension_names.len() == shape.len())?;
    let mut constraints = AxisConstraints::new(shape.len());
    constraints.reasons.push(format!("the dimensions are {}", format_quoted_list(dimension_names)));
    let (mut stimulus_axes, mut is_recognized) = (Vec::new(), false);
    let roles = dimension_names.iter().map(|name| infer_role(names::strip_size_prefix(name))).collect_vec();
    let has_trial_axis = roles.iter().any(|role| matches!(role, Some(Role::Trial | Role::Repeat)));
    for (index, name) in dimension_names.iter().enumerate() {
        constraints.allowed_axes[index] = match roles[index] {
            _ if is_by_or_ignored_column(name, options) => vec![Stimulus],
            Some(Role::Stimulus | Role::Condition) => {
                stimulus_axes.push(index);
                vec![Stimulus]
            }
            Some(Role::Trial | Role::Repeat) => vec![Trial],
            Some(Role::Neuron | Role::Channel) => vec![Neuron],
            _ if names::is_time(names::strip_size_prefix(name)) => vec![Time],
            // Each block presents every stimulus once.
            Some(Role::Block) if !has_trial_axis && shape[index] > 1 => vec![Trial],
            Some(Role::Session | Role::Block) if shape[index] > 1 => {
                constraints.reasons.push(format!("`{name}` requires `--by {name}`, for one recording each"));
                Vec::new()
            }
            _ => {
                constraints.allowed_axes[index].retain(|&axis| shape[index] > 1 || axis == Stimulus);
                is_recognized |= !names::is_placeholder(name);
                continue;
            }
        };
        is_recognized = true;
    }
    // If no other axis can be the trials, the stimulus axis has one entry per trial.
    if let ([stimulus_axis], false) =
        (&stimulus_axes[..], constraints.allowed_axes.iter().any(|allowed| allowed.contains(&Trial)))
    {
        constraints.allowed_axes[*stimulus_axis] = vec![Trial];
    }
    is_recognized.then_some(constraints)
}

/// Derives constraints by matching the lengths of the file's other vectors against `shape`.
fn infer_constraints_from_siblings(
    array_context: &mut ArrayContext,
    shape: &[usize],
) -> Result<AxisConstraints> {
    let (mut constraints, last_axis) = (AxisConstraints::new(shape.len()), shape.len() - 1);
    let list_matching_axes = |length: usize| {
        shape.iter().positions(|&axis_length| axis_length == length && length > 1).collect_vec()
    };
    // The vectors with `expected_role` whose length matches an axis, each with the matching axes.
    let list_matching_vectors = |expected_role: Role| {
        let candidates = array_context
            .siblings
            .iter()
            .filter(|sibling| infer_role(sibling.base_name()) == Some(expected_role));
        let candidates = candidates.filter(|sibling| !sibling.base_name().to_lowercase().starts_with("pref"));
        let vectors_with_axes =
            candidates.filter_map(|&sibling| Some((sibling, list_matching_axes(sibling.vector_length()?))));
        vectors_with_axes.filter(|(_, axes)| !axes.is_empty()).collect_vec()
    };
    let [stimulus_vectors, trial_vectors, neuron_vectors] =
        [Role::Stimulus, Role::Trial, Role::Neuron].map(list_matching_vectors);
    let describe_match = |sibling: &Variable, index: usize| {
        format!("{} matches axis {}", format_variables([sibling]), index + 1)
    };
    let mut load_labels = |sibling: &Variable| {
        anyhow::Ok(array_context.source.load_variable(&sibling.name)?.into_labels(sibling.base_name()))
    };

    let label_axis = stimulus_vectors.iter().map(|(_, axes)| axes[0]).min();
    if let Some(index) = label_axis {
        let axis_vectors = stimulus_vectors.iter().filter(|(_, axes)| axes[0] == index).collect_vec();
        let labels =
            Labels::join_columns(axis_vectors.iter().map(|(sibling, _)| load_labels(sibling)).try_collect()?);
        // A category vector can repeat along a stimulus axis.
        let is_category = axis_vectors.iter().all(|(sibling, _)| {
            ["categor", "class"].iter().any(|keyword| normalize_name(sibling.base_name()).contains(keyword))
        });
        let (first_vector, axes) = axis_vectors[0];
        match labels {
            _ if index > 0 && axes.len() > 1 => {
                constraints.allowed_axes[0]
                    .retain(|&axis| axis != [Trial, Stimulus][usize::from(last_axis > 1)]);
                constraints
                    .reasons
                    .push(format!("{} does not match the first axis", format_variables([*first_vector])));
            }
            _ if last_axis == 1 => constraints.assign_axis(index, Trial, describe_match(first_vector, index)),
            Some(labels)
                if labels.is_categorical()
                    && !(is_category && array_context.variable.kind == VariableKind::Numbers) =>
            {
                constraints.assign_labeled_trials(index, describe_match(first_vector, index));
            }
            _ => constraints.assign_axis(index, Stimulus, describe_match(first_vector, index)),
        }
    }
    for (sibling, axes) in &trial_vectors {
        if let [index] = axes[..]
            && load_labels(sibling)?.codes.iter().all_unique()
            && !constraints.allowed_axes.contains(&vec![Trial])
        {
            constraints.assign_axis(index, Trial, describe_match(sibling, index));
        }
    }
    let variable = array_context.variable;
    let has_path_component = |expected_role: Role| {
        // In MATLAB, `cells` is as likely to denote a cell array as neurons.
        let mut components =
            variable.name.split(['.', '/']).filter(|component| !["cell", "cells"].contains(component));
        variable.kind == VariableKind::Arrays
            && components.any(|component| infer_role(component) == Some(expected_role))
    };
    if has_path_component(Role::Trial) {
        constraints.assign_axis(0, Trial, "the cells have trial names".into());
    } else if has_path_component(Role::Neuron) {
        constraints.assign_axis(0, Neuron, "the cells have neuron names".into());
    }
    // Labels that repeat along the first of three axes are per-trial labels, regardless of their name.
    let is_trial_label_candidate = |sibling: &&&Variable| {
        let is_trial_count = matches!(
            infer_role(names::strip_size_prefix(sibling.base_name())),
            Some(Role::Trial | Role::Repeat)
        );
        let is_unambiguous = variable.kind == VariableKind::Arrays || !shape[1..].contains(&shape[0]);
        last_axis > 1
            && sibling.vector_length() == Some(shape[0])
            && is_unambiguous
            && !is_trial_count
            && infer_role(sibling.base_name()) != Some(Role::Stimulus)
    };
    for sibling in array_context.siblings.iter().filter(is_trial_label_candidate) {
        let labels = load_labels(sibling)?;
        let is_text_field = variable.kind == VariableKind::Arrays
            && labels.names.iter().any(|name| name.parse::<f64>().is_err());
        if labels.is_categorical() && (is_text_field || labels.names.len() * MIN_LABEL_REPEATS <= shape[0]) {
            constraints.assign_labeled_trials(0, describe_match(sibling, 0));
        }
    }
    if let Some((sibling, axes)) = neuron_vectors.iter().max_by_key(|(_, axes)| axes.contains(&last_axis))
        && let [index] = axes[..]
    {
        constraints.assign_axis(index, Neuron, describe_match(sibling, index));
    }
    for sibling in array_context.siblings.iter().filter(|sibling| names::is_time(sibling.base_name())) {
        let Some([index]) =
            (0..=last_axis).filter(|&index| is_bin_time_vector(sibling, shape[index])).collect_array()
        else {
            continue;
        };
        // Times along an earlier axis may be trial start times.
        let has_trial_axis = constraints.allowed_axes.contains(&vec![Trial]);
        if index == last_axis || has_trial_axis || normalize_name(sibling.base_name()).contains("bin") {
            constraints.assign_axis(index, Time, describe_match(sibling, index));
        }
    }
    let name = normalize_name(variable.base_name());
    if ["raster", "psth", "spiketrain"].iter().any(|keyword| name.contains(keyword))
        && !constraints.allowed_axes[last_axis].eq(&[Neuron])
    {
        constraints.requires_time_axis = true;
        constraints.reasons.push("its name indicates that it has time bins".into());
    }
    let is_bin_width = |sibling: &&&Variable| {
        sibling.vector_length() == Some(1)
            && ["binsize", "binwidth"]
                .iter()
                .any(|keyword| normalize_name(sibling.base_name()).starts_with(keyword))
    };
    if let Some(bin_width_variable) = array_context.siblings.iter().find(is_bin_width)
        && last_axis == 2
        && ![0, last_axis]
            .iter()
            .any(|&index| constraints.allowed_axes[index] == [[Stimulus, Trial, Neuron][index]])
    {
        constraints.requires_time_axis = true;
        constraints.reasons.push(format!("`{}` indicates that it has time bins", bin_width_variable.name));
    }
    Ok(constraints)
}

/// Returns whether `sibling` contains the times or the edges of `bin_count` bins.
pub fn is_bin_time_vector(sibling: &Variable, bin_count: usize) -> bool {
    let is_edge_vector =
        ["edge", "bin"].iter().any(|keyword| normalize_name(sibling.base_name()).contains(keyword));
    names::is_time(sibling.base_name())
        && !names::is_spike_time(sibling.base_name())
        && sibling.kind == VariableKind::Numbers
        && bin_count > 1
        && sibling
            .vector_length()
            .is_some_and(|length| length == bin_count || is_edge_vector && length == bin_count + 1)
}
