//! Assigns stimulus labels, start times and groups to an array's trials, from the file's other variables.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use mcctl_formats::table::normalize_name;
use ndarray::{Array2, concatenate};

use super::label_grid::LabelGrid;
use super::source::{ArraySource, Variable, find_variable, format_variables};
use crate::interpret::covariates;
use crate::interpret::trials::TrialMatrix;
use crate::labels::{self, Labels};
use crate::names::{Role, infer_role, may_be_stimulus};
use crate::options::{Flag, Options, is_by_or_ignored_column, is_none_keyword};
use crate::recording::{Recording, Stimulus, generate_index_names, generate_index_times};

/// Completes `recording` by labeling the trials or stimuli of a response array.
pub struct ArrayLabeler<'a> {
    pub source: &'a mut dyn ArraySource,
    /// The variables other than the responses.
    pub siblings: &'a [&'a Variable],
    /// The vectors that can have one value per trial.
    pub per_trial_vectors: Vec<&'a Variable>,
    pub options: &'a Options,
    pub recording: Recording,
}

impl ArrayLabeler<'_> {
    /// Loads the labels of `--labels` or `--stimulus-column`.
    /// Returns `Some(None)` for the value `none`, and `None` if neither flag is specified.
    fn load_specified_labels(&mut self, grid: &LabelGrid) -> Result<Option<Option<Labels>>> {
        let (flag_values, flag) = match self.options.labels.is_empty() {
            true => (&self.options.stimulus_column, Flag::StimulusColumn),
            false => (&self.options.labels, Flag::Labels),
        };
        self.recording.used_flags.push(flag);
        if flag_values.is_empty() || is_none_keyword(flag_values) {
            return Ok(is_none_keyword(flag_values).then_some(None));
        }
        let siblings = self.siblings.iter().copied().cloned().collect_vec();
        let Some(label_variables) =
            flag_values.iter().map(|name| find_variable(&siblings, name)).collect::<Option<Vec<_>>>()
        else {
            let candidates = siblings
                .iter()
                .filter(|variable| variable.vector_length() == Some(grid.element_count()))
                .collect_vec();
            let alternatives_hint = if candidates.is_empty() {
                String::new()
            } else {
                format!(", or specify {}", format_variables(candidates))
            };
            let (expected_count, specified_count) = (grid.element_count(), flag_values.len());
            ensure!(
                flag == Flag::Labels,
                "{flag}: variable not found; list labels with --labels{alternatives_hint}"
            );
            ensure!(
                specified_count == expected_count,
                "{flag} lists {specified_count} labels for {expected_count} stimuli or trials; specify one \
                 label for each{alternatives_hint}"
            );
            return Ok(Some(Some(Labels::new(
                "",
                flag_values.iter().map(|label| labels::parse_label(label)),
            ))));
        };
        let has_one_variable_per_axis = label_variables.len() == grid.shape.len();
        let load_axis_labels = |(axis, variable)| {
            grid.load_labels(self.source, variable, has_one_variable_per_axis.then_some(axis))
        };
        Ok(Some(Labels::join_columns(
            label_variables.into_iter().enumerate().map(load_axis_labels).try_collect()?,
        )))
    }

    /// Loads the per-trial vectors whose names satisfy `predicate`, except those in `--by` or `--ignore-column`.
    fn load_per_trial_labels(&mut self, predicate: impl Fn(&str) -> bool) -> Result<Vec<Labels>> {
        let vectors = self.per_trial_vectors.iter().filter(|vector| predicate(vector.base_name()));
        let vectors = vectors.filter(|vector| !is_by_or_ignored_column(vector.base_name(), self.options));
        vectors
            .map(|vector| Ok(self.source.load_variable(&vector.name)?.into_labels(vector.base_name())))
            .collect()
    }

    /// Resolves the `variable_names` of `flag` to labels: from `factors`, or else per-trial vectors at `trial_indices`.
    fn load_flag_labels(
        &mut self,
        variable_names: &[String],
        flag: Flag,
        factors: &[Labels],
        trial_indices: &[usize],
    ) -> Result<Vec<Labels>> {
        let load_named_labels = |name: &String| {
            self.recording.used_flags.push(flag);
            if let Some(factor) =
                factors.iter().find(|factor| normalize_name(&factor.source_name) == normalize_name(name))
            {
                return Ok(factor.clone());
            }
            let vector = self
                .per_trial_vectors
                .iter()
                .find(|vector| normalize_name(vector.base_name()) == normalize_name(name));
            let vector =
                vector.with_context(|| format!("{flag}: no vector `{name}` has a value for each trial"))?;
            Ok(self
                .source
                .load_variable(&vector.name)?
                .into_labels(vector.base_name())
                .select_rows(trial_indices))
        };
        variable_names.iter().map(load_named_labels).collect()
    }

    fn record_label_name(&mut self, labels: Option<&Labels>) {
        self.recording.label_name = labels.and_then(Labels::get_source_name);
        let notes = self.recording.label_name.iter().map(|name| format!("Stimuli are labeled by `{name}`."));
        self.recording.notes.extend(notes);
    }

    /// Labels the rows of the `[trial, neuron]` matrix `responses`. `start_times` has one value per trial, if present.
    pub fn label_trials(
        mut self,
        responses: Array2<f64>,
        grid: &LabelGrid,
        start_times: Option<Vec<f64>>,
    ) -> Result<Vec<Recording>> {
        let trial_count = responses.nrows();
        let labels = match self.load_specified_labels(grid)? {
            Some(specified_labels) => specified_labels,
            None => {
                let stimulus_candidates =
                    self.load_per_trial_labels(|name| infer_role(name) == Some(Role::Stimulus))?;
                labels::select_stimulus_labels(
                    stimulus_candidates,
                    &self.load_per_trial_labels(|name| may_be_stimulus(infer_role(name)))?,
                    "--labels",
                    self.options,
                )?
            }
        };
        self.record_label_name(labels.as_ref());
        if labels.is_none() {
            self.recording.notes.push("All trials belong to one stimulus (see --labels).".to_owned());
        }
        let start_times = start_times
            .or_else(|| self.load_start_times())
            .unwrap_or_else(|| generate_index_times(trial_count));
        let stimulus_labels = labels.unwrap_or_else(|| Labels::constant(trial_count));
        self.split_trials(responses, stimulus_labels, start_times, &[], &(0..trial_count).collect_vec())
    }

    fn load_start_times(&mut self) -> Option<Vec<f64>> {
        let start_time_vector = self
            .per_trial_vectors
            .iter()
            .find(|vector| infer_role(vector.base_name()) == Some(Role::Start))?;
        let start_times = self.source.load_variable(&start_time_vector.name).ok()?.into_numbers().ok()?;
        start_times.iter().all(|time| time.is_finite()).then(|| {
            self.recording.notes.push(format!("Trial start times are from `{}`.", start_time_vector.name));
            start_times.into_iter().collect()
        })
    }

    /// Splits the rows into groups and stimuli. `trial_indices` maps each row to its index in the per-trial vectors.
    fn split_trials(
        mut self,
        responses: Array2<f64>,
        stimulus_labels: Labels,
        start_times: Vec<f64>,
        factors: &[Labels],
        trial_indices: &[usize],
    ) -> Result<Vec<Recording>> {
        let options = self.options;
        let group_labels = Labels::join_columns(self.load_flag_labels(
            &options.parse_by_flag().0,
            Flag::By,
            factors,
            trial_indices,
        )?);
        self.load_flag_labels(&options.ignore_column, Flag::IgnoreColumn, factors, trial_indices)?;
        let covariates = self.load_per_trial_labels(covariates::is_covariate)?;
        let trial_matrix = TrialMatrix {
            covariates: covariates.iter().map(|labels| labels.select_rows(trial_indices)).collect(),
            stimuli: stimulus_labels.resolve_similar_labels(options)?.fill_missing_labels(options),
            row_order: (0..responses.nrows()).collect(),
            responses,
            times: start_times,
        };
        trial_matrix.split_into_groups(self.recording, group_labels, options)
    }

    /// Loads the labels along each axis of `grid`: its coordinate variable, or else its indices.
    fn load_coordinates(&mut self, grid: &LabelGrid) -> Result<Vec<Labels>> {
        let load_coordinate_labels = |(axis, dimension): (usize, &String)| {
            let candidates =
                self.siblings.iter().filter(|sibling| sibling.dimension_names == [dimension.clone()]);
            let candidates = candidates.filter(|sibling| {
                sibling.base_name() == dimension || infer_role(sibling.base_name()) == Some(Role::Stimulus)
            });
            for sibling in candidates.sorted_by_key(|sibling| sibling.base_name() != dimension) {
                let labels = grid.load_labels(self.source, sibling, Some(axis))?;
                if labels.codes.iter().unique().count() == grid.shape[axis] {
                    return Ok(labels);
                }
            }
            Ok(Labels::new(dimension, grid.list_indices(axis).iter().map(|index| Some(index.to_string()))))
        };
        grid.dimension_names.iter().enumerate().map(load_coordinate_labels).collect()
    }

    /// Labels `response_matrices`, one per stimulus. `default_labels` apply unless a flag specifies labels.
    pub fn label_stimuli(
        mut self,
        response_matrices: Vec<Array2<f64>>,
        grid: &LabelGrid,
        default_labels: Option<Labels>,
    ) -> Result<Vec<Recording>> {
        let (stimulus_count, options) = (response_matrices.len(), self.options);
        let coordinates = self.load_coordinates(grid)?;
        // Labels that vary within a matrix require concatenating the matrices into one row per trial.
        let has_declared_dimensions = !grid.dimension_names.is_empty();
        let stimulus_candidates = self.load_per_trial_labels(|name| {
            has_declared_dimensions && infer_role(name) == Some(Role::Stimulus)
        })?;
        let within_matrix_labels =
            labels::select_stimulus_labels(stimulus_candidates, &[], "--labels", options)?
                .filter(Labels::is_categorical);
        let group_label_columns = self.load_per_trial_labels(|name| {
            matches!(infer_role(name), Some(Role::Session | Role::Condition))
        })?;
        let needs_concatenation = within_matrix_labels.is_some()
            || group_label_columns.iter().any(|labels| !labels.codes.iter().all_equal())
            || options.by.is_some()
            || !options.ignore_column.is_empty();

        let is_stimulus_coordinate = |labels: &&Labels| {
            !is_by_or_ignored_column(&labels.source_name, options)
                && (labels.names.len() > 1 || !needs_concatenation)
        };
        let labels = match (self.load_specified_labels(grid)?, default_labels) {
            (Some(specified_labels), _) => specified_labels,
            (None, Some(default_labels)) => Some(default_labels),
            (None, None)
                if grid.dimension_names.len() > 1 || has_declared_dimensions && needs_concatenation =>
            {
                Labels::join_columns(coordinates.iter().filter(is_stimulus_coordinate).cloned().collect())
                    .or(Some(Labels::constant(stimulus_count)))
            }
            (None, None) => self.find_stimulus_labels(grid)?,
        };
        if needs_concatenation && response_matrices.iter().map(Array2::nrows).all_equal() {
            let stimulus_trial_pairs = (0..stimulus_count).cartesian_product(0..response_matrices[0].nrows());
            let (stimulus_indices, trial_indices): (Vec<usize>, Vec<usize>) = stimulus_trial_pairs.unzip();
            let labels = labels.unwrap_or_else(|| {
                Labels::new("", generate_index_names(stimulus_count).into_iter().map(Some))
            });
            let matrix_labels = Some(labels.select_rows(&stimulus_indices))
                .filter(|labels| labels.names.len() > 1 || within_matrix_labels.is_none());
            let labels = Labels::join_columns(
                matrix_labels
                    .into_iter()
                    .chain(within_matrix_labels.map(|labels| labels.select_rows(&trial_indices)))
                    .collect(),
            );
            self.record_label_name(labels.as_ref());
            let factors =
                coordinates.iter().map(|labels| labels.select_rows(&stimulus_indices)).collect_vec();
            let responses = concatenate(
                ndarray::Axis(0),
                &response_matrices.iter().map(|matrix| matrix.view()).collect_vec(),
            )?;
            let start_times = trial_indices.iter().map(|&trial| trial as f64).collect();
            return self.split_trials(
                responses,
                labels.context("no stimulus labels found")?,
                start_times,
                &factors,
                &trial_indices,
            );
        }
        self.record_label_name(labels.as_ref());
        let stimulus_names = match &labels {
            Some(labels) => (0..stimulus_count)
                .map(|index| labels.get_name(index).unwrap_or(labels::MISSING_LABEL).to_owned())
                .collect(),
            None => generate_index_names(stimulus_count),
        };
        if let Some(name) = stimulus_names.iter().duplicates().next() {
            bail!(
                "two stimuli have the label `{name}`; pass `--labels none`, or variables that distinguish \
                 them, or specify that axis as `trial` with --axes"
            );
        }
        let build_stimulus = |(label, responses): (_, Array2<f64>)| Stimulus {
            label,
            trial_times: generate_index_times(responses.nrows()),
            responses,
        };
        self.recording.stimuli =
            stimulus_names.into_iter().zip(response_matrices).map(build_stimulus).collect();
        Ok(vec![self.recording])
    }

    /// Finds a coordinate or stimulus vector with a unique label for each element of `grid`.
    fn find_stimulus_labels(&mut self, grid: &LabelGrid) -> Result<Option<Labels>> {
        for sibling in
            self.siblings.iter().filter(|sibling| sibling.vector_length() == Some(grid.element_count()))
        {
            let is_coordinate = grid.dimension_names.iter().any(|dimension| dimension == sibling.base_name());
            if is_coordinate || infer_role(sibling.base_name()) == Some(Role::Stimulus) {
                let labels = grid.load_labels(self.source, sibling, None)?;
                if labels.codes.iter().all_unique() {
                    return Ok(Some(labels));
                }
            }
        }
        Ok(None)
    }
}
