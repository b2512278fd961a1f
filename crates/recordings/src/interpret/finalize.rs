//! The final step for every format: removes missing values and padding, and converts rates to counts.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use ndarray::s;

use super::zero_runs::is_improbable_run;
use crate::options::{EmptyResponse, Flag, Options, Quantity};
use crate::recording::{Recording, Stimulus};

/// Multiplies the Bonferroni test count for a single neuron's zeros, because its firing rate can drift.
const NEURON_TEST_COUNT_MULTIPLIER: usize = 1000;

/// Removes padding from `recording`. Returns an error for probable padding that `options` does not resolve.
pub fn finalize_recording(recording: &mut Recording, options: &Options) -> Result<()> {
    recording.drop_missing_trials()?;
    if recording.group.is_some() {
        drop_absent_neurons(recording);
    }
    if !recording.is_spike_count {
        ensure!(
            options.values != Some(Quantity::SpikeTimes),
            "`--values spike-times` requires --window, and an array with a `time` axis or a table with a \
             trial column"
        );
        check_negative_padding(recording, options)?;
        drop_zero_padding(recording, options)?;
        mask_neuron_padding(recording, options)?;
    }
    convert_rates(recording, options);
    Ok(())
}

/// Drops the neurons that have no value in this `--by` group, since they belong to another group.
fn drop_absent_neurons(recording: &mut Recording) {
    let is_present = |&neuron: &usize| {
        recording
            .stimuli
            .iter()
            .any(|stimulus| stimulus.responses.column(neuron).iter().any(|value| !value.is_nan()))
    };
    let present_neurons = (0..recording.neuron_names.len()).filter(is_present).collect_vec();
    if present_neurons.len() < recording.neuron_names.len() {
        recording.select_neurons(&present_neurons);
    }
}

/// Returns an error if the only negative value fills a stimulus's last trial, as with -1 or -999 padding.
fn check_negative_padding(recording: &Recording, options: &Options) -> Result<()> {
    let mut last_trials =
        recording.stimuli.iter().filter_map(|stimulus| stimulus.responses.outer_iter().next_back());
    let Some(trial) = last_trials.find(|trial| trial[0] < 0.0 && trial.iter().all_equal()) else {
        return Ok(());
    };
    let (padding_value, mut values) =
        (trial[0], recording.stimuli.iter().flat_map(|stimulus| &stimulus.responses));
    ensure!(
        options.values.is_some()
            || values.any(|&value| value != padding_value && (value < 0.0 || value.fract() > 0.0)),
        "entire trials have the value {padding_value}, and all other values are counts; write NaN for padding, \
         or pass `--values counts` if they are responses"
    );
    Ok(())
}

/// Applies `--zero-trials` to trailing all-zero trials. Without the flag, an improbable run is an error.
fn drop_zero_padding(recording: &mut Recording, options: &Options) -> Result<()> {
    let (stimulus_count, mut dropped_count) = (recording.stimuli.len(), 0);
    for Stimulus { label, responses, trial_times } in &mut recording.stimuli {
        let trials = responses.outer_iter().rev();
        let zero_count =
            trials.take_while(|trial| trial.iter().all(|value| *value == 0.0 || value.is_nan())).count();
        let retained_count = trial_times.len() - zero_count;
        match options.zero_trials {
            _ if zero_count == 0 => {}
            Some(EmptyResponse::Zero) => {}
            Some(EmptyResponse::Missing) => {
                *responses = responses.slice(s![..retained_count, ..]).to_owned();
                trial_times.truncate(retained_count);
                dropped_count += zero_count;
            }
            None => {
                let trial_response_sums = responses.outer_iter().take(retained_count);
                let trial_response_sums = trial_response_sums
                    .map(|trial| trial.fold(0.0, |sum, value| sum + value.abs().max(0.0)))
                    .collect_vec();
                if is_improbable_run(zero_count, &trial_response_sums, stimulus_count) {
                    bail!(
                        "the last {zero_count} of {} trials of stimulus {label} are all zero, which is \
                         improbable at a mean of {:.1} per trial over all neurons; pass `--zero-trials \
                         missing` if they are padding, or `--zero-trials zero` if they are responses",
                        trial_times.len(),
                        trial_response_sums.iter().sum::<f64>() / retained_count as f64
                    );
                }
            }
        }
    }
    if dropped_count > 0 {
        recording.stimuli.retain(|stimulus| !stimulus.trial_times.is_empty());
        ensure!(
            !recording.stimuli.is_empty(),
            "`--zero-trials missing` excludes every trial: every response is zero"
        );
        recording.notes.push(format!("Trailing all-zero trials were excluded: {dropped_count}."));
    }
    Ok(())
}

/// Applies `--zero-trials` to a neuron that is zero in the last trials of every stimulus, which indicates that
/// neurons with unequal trial counts were padded.
fn mask_neuron_padding(recording: &mut Recording, options: &Options) -> Result<()> {
    let (neuron_count, mut masked_count) = (recording.neuron_names.len(), 0);
    for neuron in (0..neuron_count).filter(|_| options.zero_trials != Some(EmptyResponse::Zero)) {
        let count_trailing_zeros = |stimulus: &Stimulus| {
            stimulus.responses.column(neuron).iter().rev().take_while(|&&value| value == 0.0).count()
        };
        let run_lengths =
            recording.stimuli.iter().map(count_trailing_zeros).take_while(|&count| count > 0).collect_vec();
        let Some(&min_run_length) =
            run_lengths.iter().min().filter(|_| run_lengths.len() == recording.stimuli.len())
        else {
            continue;
        };
        let list_preceding_responses = |stimulus: &Stimulus, run_length: usize| {
            let responses = stimulus.responses.slice(s![..stimulus.trial_times.len() - run_length, neuron]);
            responses.iter().filter(|value| !value.is_nan()).map(|value| value.abs()).collect_vec()
        };
        let preceding_responses = recording
            .stimuli
            .iter()
            .flat_map(|stimulus| list_preceding_responses(stimulus, min_run_length))
            .collect_vec();
        if !is_improbable_run(
            min_run_length * run_lengths.len(),
            &preceding_responses,
            NEURON_TEST_COUNT_MULTIPLIER * neuron_count,
        ) {
            continue;
        }
        ensure!(
            options.zero_trials.is_some(),
            "neuron {} is zero in the last {min_run_length} trials of every stimulus, which is improbable \
             at its mean of {:.1}; pass `--zero-trials missing` if they are padding, or `--zero-trials \
             zero` if they are responses",
            recording.neuron_names[neuron],
            preceding_responses.iter().sum::<f64>() / preceding_responses.len() as f64
        );
        for (stimulus, run_length) in recording.stimuli.iter_mut().zip(run_lengths) {
            let has_extra_padding = is_improbable_run(
                run_length - min_run_length,
                &list_preceding_responses(stimulus, run_length),
                1,
            );
            let masked_length = if has_extra_padding { run_length } else { min_run_length };
            stimulus
                .responses
                .slice_mut(s![stimulus.trial_times.len() - masked_length.., neuron])
                .fill(f64::NAN);
            masked_count += masked_length;
        }
    }
    if masked_count > 0 {
        recording
            .notes
            .push(format!("Trailing zeros of individual neurons are missing values: {masked_count}."));
        recording.drop_missing_trials()?;
    }
    Ok(())
}

/// Multiplies rates by the duration of `--window`, if it is specified.
fn convert_rates(recording: &mut Recording, options: &Options) {
    match (recording.is_rate, options.window) {
        (false, _) => {}
        (true, None) => recording.notes.push(
            "The responses are rates (see --values), so there is no Fano factor; --window START:END \
             converts Hz to counts."
                .into(),
        ),
        (true, Some((start, end))) => {
            recording.stimuli.iter_mut().for_each(|stimulus| stimulus.responses *= end - start);
            recording.notes.push(format!("Rates in Hz were converted to counts from {start} to {end} s."));
            recording.is_rate = false;
            recording.used_flags.push(Flag::Window);
        }
    }
}
