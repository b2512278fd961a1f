//! Interprets a file of named arrays: selects the response variables and their labels.

mod axis_inference;
mod label_grid;
mod labeler;
mod layout;
pub mod source;
mod vectors;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::numpy::format_array_name;
use ndarray::{Array2, concatenate};

use self::axis_inference::ArrayContext;
use self::label_grid::LabelGrid;
use self::labeler::ArrayLabeler;
use self::layout::{Layout, TimeReduction};
use self::source::{
    ArraySource, DIMENSION_KEYS, Variable, VariableKind, find_variable, format_variables,
    split_dimension_names, strip_common_path_components,
};
use super::{spikes, time_bins};
use crate::labels::{self, Labels};
use crate::limits::{check_dimensions, check_value_count};
use crate::names::{Role, infer_role};
use crate::options::{Axis, Flag, Options, Quantity};
use crate::recording::{Recording, generate_index_names};

/// A matrix with at most this many rows may be row vectors of spike times and ids.
const MAX_VECTOR_ROWS: usize = 3;

/// Reads the recordings in `source`: one, or one per `--by` group.
pub fn read_recordings(source: &mut dyn ArraySource, options: &Options) -> Result<Vec<Recording>> {
    let mut variables = source.list_variables();
    apply_dimension_names(source, &mut variables);
    apply_unit(source, &mut variables);
    let mut recordings = match select_main_vector(&variables, options) {
        Some(main_vector) => vectors::read_recordings(source, &variables, main_vector, options)?,
        None => read_arrays(source, &variables, options)?,
    };
    if variables.iter().any(|variable| !variable.name.is_empty()) {
        recordings.iter_mut().for_each(|recording| recording.used_flags.push(Flag::Variable));
    }
    Ok(recordings)
}

/// Sets dimension names from a variable such as `dims = ["trial", "neuron"]` or FieldTrip's `dimord`.
fn apply_dimension_names(source: &mut dyn ArraySource, variables: &mut [Variable]) {
    let is_dimension_list = |variable: &&Variable| {
        DIMENSION_KEYS.contains(&variable.base_name()) && variable.kind == VariableKind::Labels
    };
    let Some(Ok(value)) =
        variables.iter().find(is_dimension_list).map(|variable| source.load_variable(&variable.name))
    else {
        return;
    };
    let dimension_names = split_dimension_names(value.into_label_strings().into_iter().flatten().collect());
    for variable in variables.iter_mut().filter(|variable| variable.kind == VariableKind::Numbers) {
        if variable.dimension_names.is_empty()
            && variable.shape.len() == dimension_names.len()
            && variable.vector_length().is_none()
        {
            variable.dimension_names.clone_from(&dimension_names);
        }
    }
}

/// Sets the unit of the response candidates from a variable such as `units = "Hz"`.
fn apply_unit(source: &mut dyn ArraySource, variables: &mut [Variable]) {
    let is_unit = |variable: &&Variable| {
        ["unit", "units"].contains(&variable.base_name())
            && variable.kind == VariableKind::Labels
            && variable.vector_length() == Some(1)
    };
    let value = variables.iter().find(is_unit).and_then(|unit| source.load_variable(&unit.name).ok());
    let Some(unit) = value.and_then(|value| value.into_label_strings().pop().flatten()) else { return };
    for variable in
        variables.iter_mut().filter(|variable| is_response_candidate(variable) && variable.unit.is_empty())
    {
        variable.unit.clone_from(&unit);
    }
}

/// Returns the main vector if the responses are stored as vectors with one entry per spike or response.
fn select_main_vector<'a>(variables: &'a [Variable], options: &Options) -> Option<&'a Variable> {
    let main_vector = vectors::find_main_vector(variables, options);
    match &options.variable[..] {
        [] if options.window.is_some() && main_vector.is_some_and(Variable::is_spike_time) => main_vector,
        [] => main_vector.filter(|main_vector| {
            !variables
                .iter()
                .any(|variable| variable.name != main_vector.name && is_response_candidate(variable))
        }),
        [name] => find_variable(variables, name).filter(|variable| {
            let is_main_vector = main_vector.is_some_and(|main_vector| main_vector.name == variable.name);
            is_main_vector
                || variable.vector_length().is_some() && options.values == Some(Quantity::SpikeTimes)
        }),
        _ => None,
    }
}

fn read_arrays(
    source: &mut dyn ArraySource,
    variables: &[Variable],
    options: &Options,
) -> Result<Vec<Recording>> {
    let mut response_variables = select_response_variables(source, variables, options)?;
    let siblings = variables
        .iter()
        .filter(|sibling| response_variables.iter().all(|variable| variable.name != sibling.name))
        .collect_vec();
    let mut recording = Recording { used_flags: vec![Flag::Axes], ..Recording::default() };
    let (mut layouts, mut path_labels, mut is_rate_by_layout) = (Vec::new(), None, Vec::new());
    if is_array_per_stimulus(&response_variables, options) {
        let mut labeled_variables = strip_common_path_components(&response_variables, source.is_matlab())
            .into_iter()
            .zip(response_variables)
            .collect_vec();
        if options.variable.is_empty() {
            labeled_variables.sort_by(|a, b| labels::compare_labels(&a.0, &b.0));
        }
        path_labels =
            Some(Labels::new("", labeled_variables.iter().map(|(label, _)| labels::parse_label(label))));
        response_variables = labeled_variables.into_iter().map(|(_, variable)| variable).collect();
        let count_values = |variable: &&Variable| {
            variable.shape.iter().fold(1, |product, &length| length.saturating_mul(product))
        };
        check_value_count(&[response_variables.iter().map(count_values).fold(0, usize::saturating_add)])?;
        let cells = response_variables
            .iter()
            .map(|variable| source.load_variable(&variable.name)?.into_numbers())
            .try_collect()?;
        let variable = Variable { kind: VariableKind::Arrays, ..response_variables[0].clone() };
        let mut array_context = ArrayContext { source, variable: &variable, siblings: &siblings, options };
        let layout = layout::read_cell_array_layout(&mut array_context, cells)?;
        is_rate_by_layout.push(layout::has_rate_values(&array_context));
        recording.notes.push(format!("Read {}.", layout.description));
        recording.neuron_names = generate_index_names(layout.matrices[0].ncols());
        layouts.push(layout);
    }
    for &variable in response_variables.iter().filter(|_| path_labels.is_none()) {
        let (name, mut array_context) = (
            format_array_name(&variable.name),
            ArrayContext { source, variable, siblings: &siblings, options },
        );
        let layout = layout::read_layout(&mut array_context)
            .and_then(|layout| check_values_are_responses(&array_context, layout));
        let layout = layout.with_context(|| format!("in {name}"))?;
        is_rate_by_layout.push(layout::has_rate_values(&array_context));
        let hint = if options.axes.is_empty() { " (see --axes)" } else { "" };
        recording.notes.push(format!("Read {name} as {}{hint}.", layout.description));
        let prefix = if response_variables.len() > 1 { format!("{}:", variable.name) } else { String::new() };
        recording
            .neuron_names
            .extend((0..layout.matrices[0].ncols()).map(|neuron| format!("{prefix}{neuron}")));
        layouts.push(layout);
    }
    ensure!(
        is_rate_by_layout.iter().all_equal(),
        "--variable concatenates rates with counts; specify variables of one quantity, or pass --values"
    );
    let Layout { mut matrices, axes, grid, reduction, .. } = concatenate_neurons(layouts)?;
    match reduction {
        TimeReduction::None => {}
        TimeReduction::Bins { flag, .. } => recording.used_flags.push(flag),
        TimeReduction::Spikes(_) => {
            recording.used_flags.extend([Flag::Window, Flag::ClockRate]);
            recording.is_spike_count = true;
        }
    }
    recording.is_rate = is_rate_by_layout[0] && !recording.is_spike_count;

    let (trial_count, neuron_count) = matrices[0].dim();
    // A coordinate variable belongs to its declared dimension. Any other vector can match an axis by length.
    let list_vectors_along = |axis: Axis, length: usize, allows_undeclared: bool| {
        let is_along_axis = |sibling: &&Variable| match response_variables[0]
            .dimension_names
            .iter()
            .position(|name| sibling.dimension_names.contains(name))
        {
            Some(index) => axes.get(index) == Some(&axis),
            None => allows_undeclared,
        };
        siblings
            .iter()
            .copied()
            .filter(|sibling| sibling.vector_length() == Some(length))
            .filter(is_along_axis)
            .collect_vec()
    };
    for name_vector in list_vectors_along(Axis::Neuron, neuron_count, true)
        .iter()
        .filter(|sibling| infer_role(sibling.base_name()) == Some(Role::Neuron))
    {
        let labels = source.load_variable(&name_vector.name)?.into_labels("");
        if labels.names.len() == neuron_count {
            recording.neuron_names =
                (0..neuron_count).filter_map(|neuron| labels.get_name(neuron)).map(str::to_owned).collect();
            recording.notes.push(format!("Neuron names are from `{}`.", name_vector.name));
            break;
        }
    }
    let has_stimuli = axes.contains(&Axis::Stimulus);
    let is_unambiguous = !has_stimuli || ![matrices.len(), neuron_count].contains(&trial_count);
    let per_trial_vectors = list_vectors_along(Axis::Trial, trial_count, is_unambiguous);
    let labeler = ArrayLabeler { source, siblings: &siblings, per_trial_vectors, options, recording };
    // Ignore a stimulus axis of length 1, unless its dimension name identifies it as the stimulus.
    let is_degenerate = |name: &String| infer_role(name) != Some(Role::Stimulus) && options.by.is_none();
    match has_stimuli {
        false => labeler.label_trials(matrices.remove(0), &grid, None),
        true if matrices.len() == 1
            && !grid.dimension_names.is_empty()
            && grid.dimension_names.iter().all(is_degenerate) =>
        {
            labeler.label_trials(matrices.remove(0), &LabelGrid::from_length(trial_count), None)
        }
        true => labeler.label_stimuli(matrices, &grid, path_labels),
    }
}

/// Returns an error if the values appear to be time bins or spike times instead of responses.
fn check_values_are_responses(array_context: &ArrayContext, layout: Layout) -> Result<Layout> {
    let (options, first_matrix) = (array_context.options, &layout.matrices[0]);
    if !matches!(layout.reduction, TimeReduction::None) {
        return Ok(layout);
    }
    let is_neuron_name = |name: &str| infer_role(name) == Some(Role::Neuron);
    let is_default_order = options.axes.is_empty()
        && !array_context.variable.dimension_names.iter().any(|name| is_neuron_name(name))
        && !array_context.siblings.iter().any(|sibling| {
            is_neuron_name(sibling.base_name()) && sibling.vector_length() == Some(first_matrix.ncols())
        });
    let (default_axes, raster_hint) = match layout.axes.len() {
        2 => ("trial,neuron", "`--axes trial,time` for one neuron"),
        _ => ("stimulus,trial,neuron", "`--axes trial,neuron,time` or the actual axis order"),
    };
    // The longest axis of a raster is time.
    let raster_axes_hint = match first_matrix.nrows() > first_matrix.ncols() && layout.axes.len() == 3 {
        true => "`--axes trial,time,neuron` or `--axes neuron,time,trial`",
        false => raster_hint,
    };
    ensure!(
        !is_default_order || !time_bins::is_raster(&layout.matrices),
        "nearly all values are 0 or 1, as in a raster's time bins; pass {raster_axes_hint} (--bins selects \
         a range), or `--axes {default_axes}` if they are responses"
    );
    if options.values.is_some() {
        return Ok(layout);
    }
    let override_hint = "or pass `--values counts` if they are responses";
    ensure!(
        !(array_context.variable.is_spike_time() && array_context.variable.vector_length().is_none()
            || spikes::are_spike_trains(first_matrix.outer_iter())),
        "the array contains spike times, padded to equal length; specify their axis as `time`, as in \
         {raster_hint}, and count them with --window START:END, {override_hint}"
    );
    let has_row_vectors = first_matrix.nrows() <= MAX_VECTOR_ROWS && !layout.axes.contains(&Axis::Stimulus);
    let matrix = if has_row_vectors { first_matrix.t() } else { first_matrix.view() };
    if let (1, Some(index)) = (layout.matrices.len(), spikes::find_increasing_column(matrix)) {
        bail!(
            "{} {index} is almost monotonically nondecreasing, so it contains spike times or an index, not counts; {}, \
             {override_hint}",
            if has_row_vectors { "row" } else { "column" },
            spikes::SPIKE_COUNTING_HINT
        );
    }
    ensure!(
        layout.matrices.len() > 1 || !spikes::is_event_list(matrix),
        "one vector of the matrix contains non-integers and the others integers, which indicates spike times \
         and their ids; {}, {override_hint}",
        spikes::SPIKE_COUNTING_HINT
    );
    Ok(layout)
}

fn is_response_candidate(variable: &Variable) -> bool {
    match variable.kind {
        VariableKind::Numbers => variable.vector_length().is_none() && !variable.shape.contains(&0),
        VariableKind::Unreadable => {
            matches!(infer_role(variable.base_name()), Some(Role::Count | Role::Response))
        }
        kind => kind == VariableKind::Arrays,
    }
}

/// Returns the variables that `--variable` names, or else those that are unambiguously the responses.
fn select_response_variables<'a>(
    source: &mut dyn ArraySource,
    variables: &'a [Variable],
    options: &Options,
) -> Result<Vec<&'a Variable>> {
    ensure!(!variables.is_empty(), "the file contains no arrays");
    if let [variable] = variables
        && (variable.name.is_empty() || options.variable.is_empty())
    {
        return Ok(vec![variable]);
    }
    if !options.variable.is_empty() {
        let format_missing_error = |name| {
            format!(
                "--variable: `{name}` does not match exactly one array; the file contains {}",
                format_variables(variables)
            )
        };
        let selected_variables = options
            .variable
            .iter()
            .map(|name| find_variable(variables, name).with_context(|| format_missing_error(name)));
        let selected_variables: Vec<_> = selected_variables.try_collect()?;
        ensure!(
            selected_variables.iter().map(|variable| &variable.name).all_unique(),
            "--variable lists an array twice"
        );
        return Ok(selected_variables);
    }
    match &variables.iter().filter(|variable| is_response_candidate(variable)).collect_vec()[..] {
        [variable] => Ok(vec![variable]),
        [] => {
            if let Some(unreadable) =
                variables.iter().find(|variable| variable.kind == VariableKind::Unreadable)
            {
                source.load_variable(&unreadable.name)?;
            }
            bail!(
                "the file contains no numeric matrix, only {}; select one with --variable",
                format_variables(variables)
            )
        }
        candidates if is_array_per_stimulus(candidates, options) => Ok(candidates.to_vec()),
        candidates => bail!(
            "the responses could be {}; choose with --variable NAME (NAME,NAME concatenates their neurons), or \
             pass `--axes stimulus,trial,neuron` if each is one stimulus's matrix",
            format_variables(candidates.iter().copied())
        ),
    }
}

/// Returns whether each variable is one stimulus: `--axes` has a leading `stimulus` axis that they lack.
fn is_array_per_stimulus(variables: &[&Variable], options: &Options) -> bool {
    let has_expected_rank = |variable: &&Variable| {
        variable.kind == VariableKind::Numbers && variable.shape.len() + 1 == options.axes.len()
    };
    variables.len() > 1
        && options.axes.first() == Some(&Axis::Stimulus)
        && variables.iter().all(has_expected_rank)
}

/// Concatenates `layouts` along the neuron axis.
fn concatenate_neurons(mut layouts: Vec<Layout>) -> Result<Layout> {
    let mut combined_layout = layouts.remove(0);
    if layouts.is_empty() {
        return Ok(combined_layout);
    }
    let list_trial_counts = |layout: &Layout| layout.matrices.iter().map(Array2::nrows).collect_vec();
    if let Some(mismatched_layout) =
        layouts.iter().find(|layout| list_trial_counts(layout) != list_trial_counts(&combined_layout))
    {
        bail!(
            "cannot concatenate {} with {}: their stimuli and trials must match",
            combined_layout.description,
            mismatched_layout.description
        );
    }
    check_dimensions(
        combined_layout.matrices.len(),
        list_trial_counts(&combined_layout).iter().sum(),
        layouts.iter().chain([&combined_layout]).map(|layout| layout.matrices[0].ncols()).sum(),
    )?;
    for (index, matrix) in combined_layout.matrices.iter_mut().enumerate() {
        let views =
            [matrix.view()].into_iter().chain(layouts.iter().map(|layout| layout.matrices[index].view()));
        *matrix = concatenate(ndarray::Axis(1), &views.collect_vec())?;
    }
    Ok(combined_layout)
}
