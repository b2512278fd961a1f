//! The population measurement: stores every layer's trials and analyzes them like a recording.

use anyhow::Result;
use mcctl_backend_api::split_range_evenly;
use mcctl_spec::random::RngPurpose;
use mcctl_spec::{StimulusStep, codec};
use mcctl_stats::{
    AnalysisOptions, DistanceRegression, Moments, PopulationStatistics, PopulationSums, ResponseKind,
    as_views,
};
use mcctl_task_memory::batching::POPULATION_TRIALS_PER_BLOCK;
use ndarray::{Array2, Array3, Axis, s};

use crate::condition::{BLANK_INDEX, Condition, RecordedLayer, concatenate_layers};
use crate::parallel::map_reduce_ordered;
use crate::task_io::TaskOutcome;

/// One layer's response to one stimulus.
struct LayerResponse {
    /// Shape `[trial, neuron]`.
    center_units: Array2<f32>,
    /// The statistics of the units in the center row. Each channel is treated as a separate stimulus.
    row_sums: PopulationSums,
}

/// Computes the population statistics of each recorded layer.
pub fn measure_population(condition: &Condition, steps: &[StimulusStep]) -> Result<TaskOutcome> {
    let layers = &condition.layers;
    let mut accumulators =
        Vec::from_iter(layers.iter().map(|layer| (Vec::new(), PopulationSums::new(layer.info.shape.width))));
    let sample_stimuli = |stimulus_indices: &[usize]| {
        stimulus_indices
            .iter()
            .map(|&stimulus_index| Ok((stimulus_index, sample_responses(condition, stimulus_index)?)))
            .collect()
    };
    let response_bytes =
        layers.iter().map(|layer| size_of::<f32>() * condition.trial_count * layer.info.neuron_count());
    map_reduce_ordered(
        &condition.start_progress(),
        condition.get_batch_plan().with_result_bytes(response_bytes.sum()),
        sample_stimuli,
        |group: Vec<_>| {
            for (stimulus_index, responses) in group {
                for ((center_units, row_sums), response) in accumulators.iter_mut().zip(responses) {
                    center_units.push(response.center_units);
                    if stimulus_index != BLANK_INDEX {
                        row_sums.merge(response.row_sums);
                    }
                }
            }
            Ok(())
        },
    )?;

    let compute_statistics =
        |(layer, (center_units, row_sums)): (&RecordedLayer, (Vec<Array2<f32>>, PopulationSums))| {
            condition.context.progress.advance(0)?;
            let resampling_key =
                condition.context.derive_model_key(RngPurpose::Resampling).fold_in(layer.info.number);
            let options = AnalysisOptions {
                layer: layer.info.number,
                factor_neuron_indices: layer.factor_neuron_indices.clone(),
                steps,
                response_kind: if layer.info.is_non_negative {
                    ResponseKind::Nonnegative
                } else {
                    ResponseKind::Signed
                },
                is_basic: false,
                key: resampling_key,
            };
            let center_units = Vec::from_iter(center_units.into_iter().map(|trials| trials.mapv(f64::from)));
            let mut stimulus_responses = as_views(&center_units);
            let blank_responses = stimulus_responses.pop();
            let (mut statistics, _) =
                PopulationStatistics::compute(&stimulus_responses, blank_responses, &options);
            let column_coordinates =
                Vec::from_iter((0..layer.info.shape.width).map(|column| vec![column as f64]));
            statistics.extended.distance_regression = DistanceRegression::from_correlations(
                &row_sums.compute_pair_correlations().noise,
                &column_coordinates,
                resampling_key,
            );
            Ok(statistics)
        };
    let statistics = layers.iter().zip(accumulators).map(compute_statistics).collect::<Result<Vec<_>>>()?;
    Ok(TaskOutcome::from_measurement(codec::encode(&statistics), None))
}

fn sample_responses(condition: &Condition, stimulus_index: usize) -> Result<Vec<LayerResponse>> {
    let layers = &condition.layers;
    let mut feature_map_moments = Vec::from_iter(layers.iter().map(|_| Vec::<Moments>::new()));
    let mut sample_block = |block| {
        let center_rows = condition.sample_layer_responses(&[stimulus_index], block, |sampler, trials| {
            sampler.sample_center_rows(trials)
        })?;
        let reduce_rows = |((center_rows, layer), feature_map_moments): (
            (Array3<f32>, &RecordedLayer),
            &mut Vec<Moments>,
        )| {
            let (channel_count, center_column) = (layer.info.neuron_count(), layer.info.shape.width / 2);
            for channel in 0..channel_count {
                let moments = Moments::from_responses(center_rows.slice(s![0, .., channel..;channel_count]));
                match feature_map_moments.get_mut(channel) {
                    Some(accumulated_moments) => accumulated_moments.merge(&moments),
                    None => feature_map_moments.push(moments),
                }
            }
            center_rows
                .slice(s![.., .., center_column * channel_count..(center_column + 1) * channel_count])
                .to_owned()
        };
        Ok(center_rows.into_iter().zip(layers).zip(&mut feature_map_moments).map(reduce_rows).collect())
    };
    let center_units = split_range_evenly(condition.trial_count, POPULATION_TRIALS_PER_BLOCK)
        .map(&mut sample_block)
        .collect::<Result<Vec<_>>>()?;
    let build_response =
        |((center_units, feature_map_moments), layer): ((Array3<f32>, Vec<Moments>), &RecordedLayer)| {
            let mut row_sums = PopulationSums::new(layer.info.shape.width);
            feature_map_moments.iter().for_each(|moments| row_sums.add_stimulus(moments));
            LayerResponse {
                center_units: center_units.index_axis(Axis(0), 0).as_standard_layout().into_owned(),
                row_sums,
            }
        };
    Ok(concatenate_layers(&center_units, Axis(1))?
        .into_iter()
        .zip(feature_map_moments)
        .zip(layers)
        .map(build_response)
        .collect())
}
