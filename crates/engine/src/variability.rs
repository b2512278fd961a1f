//! The variability measurement: streaming statistics of every recorded layer's center units.

use anyhow::Result;
use mcctl_backend_api::split_range_evenly;
use mcctl_spec::codec;
use mcctl_spec::random::RngPurpose;
use mcctl_stats::factor::ModeSums;
use mcctl_stats::{LayerSums, Moments, PopulationSums, shuffle_trials};
use mcctl_task_memory::batching::TRIALS_PER_BLOCK;
use ndarray::Axis;
use rayon::prelude::*;

use crate::condition::{BLANK_INDEX, CENTER_UNIT_SELECTOR, Condition, RecordedLayer};
use crate::parallel::map_reduce_ordered;
use crate::task_io::TaskOutcome;

/// One layer's response to one stimulus.
struct LayerResponse {
    moments: Moments,
    /// The moments of the factor analysis neurons with their trials permuted: the null model.
    shuffled_moments: Moments,
}

/// Returns the per-layer summaries, with the mergeable sums as the array blob.
pub fn measure_variability(condition: &Condition) -> Result<TaskOutcome> {
    let layers = &condition.layers;
    let mut sums_by_layer =
        Vec::from_iter(layers.iter().map(|RecordedLayer { info, factor_neuron_indices }| LayerSums {
            layer: info.number,
            population: PopulationSums::new(info.neuron_count()),
            factor_neuron_indices: factor_neuron_indices.clone(),
            modes: ModeSums::new(factor_neuron_indices.len()),
        }));
    let reduce_stimuli = |stimulus_indices: &[usize]| {
        let responses = sample_responses(condition, stimulus_indices)?.into_par_iter().zip(stimulus_indices);
        let fit_factors = |(responses, &stimulus): (Vec<LayerResponse>, &usize)| {
            Vec::from_iter(responses.into_iter().zip(layers).map(
                |(LayerResponse { moments, shuffled_moments }, layer)| {
                    let mode_sums = (stimulus != BLANK_INDEX).then(|| {
                        ModeSums::from_stimulus(
                            &moments.select_neurons(&layer.factor_neuron_indices),
                            &shuffled_moments,
                        )
                    });
                    (moments, mode_sums)
                },
            ))
        };
        Ok(responses.map(fit_factors).collect::<Vec<_>>())
    };
    let scatter_bytes = condition
        .context
        .network
        .blocks
        .iter()
        .map(|block| size_of::<f64>() * block.feature_map.channel_count.pow(2));
    map_reduce_ordered(
        &condition.start_progress(),
        condition.get_batch_plan().with_result_bytes(scatter_bytes.sum()),
        reduce_stimuli,
        |group| {
            for stimulus_results in group {
                for (layer_sums, (moments, mode_sums)) in sums_by_layer.iter_mut().zip(stimulus_results) {
                    match mode_sums {
                        Some(mode_sums) => {
                            layer_sums.population.add_stimulus(&moments);
                            layer_sums.modes.merge(mode_sums);
                        }
                        None => layer_sums.population.set_blank(&moments),
                    }
                }
            }
            Ok(())
        },
    )?;
    let summaries: Vec<_> = sums_by_layer.par_iter().map(LayerSums::summarize).collect();
    Ok(TaskOutcome::from_measurement(codec::encode(&summaries), Some(codec::encode(&sums_by_layer))))
}

/// Returns the responses indexed by `[stimulus][layer]`.
fn sample_responses(condition: &Condition, stimulus_indices: &[usize]) -> Result<Vec<Vec<LayerResponse>>> {
    let layers = &condition.layers;
    let mut responses_by_stimulus =
        Vec::from_iter(stimulus_indices.iter().map(|_| Vec::<LayerResponse>::new()));
    for block in split_range_evenly(condition.trial_count, TRIALS_PER_BLOCK) {
        let layer_trials =
            condition.sample_layer_responses(stimulus_indices, block.clone(), CENTER_UNIT_SELECTOR)?;
        responses_by_stimulus.par_iter_mut().zip(stimulus_indices).enumerate().for_each(
            |(stimulus_index, (layer_responses, &stimulus))| {
                let permutation_key = condition
                    .context
                    .derive_model_key(RngPurpose::TrialOrder)
                    .fold_in(stimulus)
                    .fold_in(block.start);
                for (layer_index, (trials, layer)) in layer_trials.iter().zip(layers).enumerate() {
                    let trials = trials.index_axis(Axis(0), stimulus_index);
                    let mut shuffled_trials = trials.select(Axis(1), &layer.factor_neuron_indices);
                    shuffle_trials(shuffled_trials.view_mut(), permutation_key.fold_in(layer_index));
                    let (moments, shuffled_moments) =
                        (Moments::from_responses(trials), Moments::from_responses(shuffled_trials.view()));
                    match layer_responses.get_mut(layer_index) {
                        Some(layer_response) => {
                            layer_response.moments.merge(&moments);
                            layer_response.shuffled_moments.merge(&shuffled_moments);
                        }
                        None => layer_responses.push(LayerResponse { moments, shuffled_moments }),
                    }
                }
            },
        );
    }
    Ok(responses_by_stimulus)
}
