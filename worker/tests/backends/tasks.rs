//! Runs complete tasks through the engine.

use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use mcctl_backend_api::{Cancelled, Progress};
use mcctl_engine::{TaskInputs, TaskOutcome};
use mcctl_model::Network;
use mcctl_model::weights::initialize_weights;
use mcctl_model::weights::{decode_weights, encode_weights};
use mcctl_spec::settings::{Backend, Compute, Precision};
use mcctl_spec::{
    Analysis, Checkpoint, Digest, Measurement, OptimizerConfig, Split, Stimuli, Task, TaskOutput,
    TaskPayload, TrainingConfig, WeightSource, codec,
};
use mcctl_stats::{LayerSummary, Moments, PopulationSums};
use mcctl_task_memory::{ExecutionLimits, ExecutionTarget, TaskMemory};
use mcctl_worker::MemoryBudget;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{build_architecture, create_test_backend};

/// A tensor's name, shape and values.
type NamedTensor = (String, Vec<usize>, Vec<f64>);

struct TestContext {
    training_config: TrainingConfig,
    inputs: TaskInputs,
}

impl TestContext {
    fn new(learning_rate: f64) -> Self {
        let dataset_blob = mcctl_data::generate_grating_dataset()
            .images
            .select_subset(mcctl_data::SubsetOptions { limit: Some(120), seed: 0 })
            .encode()
            .unwrap();
        let training_config = TrainingConfig {
            version: TrainingConfig::VERSION,
            seed: 0,
            split: Split {
                data_digest: Digest::hash_bytes(&dataset_blob),
                image_count: 120,
                seed: 0,
                fold: 0,
                test_range: 0..40,
            },
            architecture: mcctl_spec::Architecture {
                class_count: 10,
                ..build_architecture([32, 32, 3], &[&[4], &[24], &[24]], &[0.5, 0.5, 0.0])
            },
            weight_source: WeightSource::Trained(OptimizerConfig { batch_size: 16, learning_rate, l2: 1e-4 }),
            compute: Compute::default(),
            retrain_index: 0,
            augmentation: mcctl_spec::Augmentation::PAPER,
        };
        Self {
            inputs: TaskInputs([(training_config.split.data_digest, dataset_blob.into())].into()),
            training_config,
        }
    }

    fn create_task(&self, epoch: u32, analysis: Option<Analysis>, parent: Option<Checkpoint>) -> Task {
        let create_measurement = |analysis: Analysis| TaskPayload::Measure {
            stimulus_range: 0..analysis.stimulus_count(),
            measurement: Measurement::new(analysis, None),
        };
        Task {
            id: Digest::default(),
            training_config: self.training_config.clone(),
            epoch,
            payload: analysis.map_or(TaskPayload::Train, create_measurement),
            parent,
        }
    }

    fn run_task(&mut self, task: &Task, thread_count: usize) -> TaskOutcome {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap();
        let outcome = pool
            .install(|| {
                mcctl_engine::run_task(
                    &*create_test_backend(
                        self.training_config.compute.backend,
                        Precision::Auto,
                        thread_count,
                    ),
                    task,
                    &self.inputs,
                    &Progress::default(),
                )
            })
            .unwrap();
        self.inputs.0.extend(outcome.blobs.iter().map(|blob| (Digest::hash_bytes(blob), blob.clone())));
        outcome
    }

    fn train_epoch(&mut self, epoch: u32, parent: Option<Checkpoint>) -> Checkpoint {
        let TaskOutput::Checkpoint(checkpoint) =
            self.run_task(&self.create_task(epoch, None, parent), 1).output
        else {
            panic!("training diverged")
        };
        checkpoint
    }
}

fn create_variability_analysis(trial_count: usize, contrast: f64, input_noise: f64) -> Option<Analysis> {
    let stimuli = Stimuli::TestImages(5);
    Some(Analysis::Variability(mcctl_spec::StimulusConfig {
        stimuli,
        trial_count,
        contrast,
        input_noise,
        input_noise_per_trial: false,
    }))
}

#[test]
fn results_are_bit_identical_for_any_thread_count() {
    check_thread_count_invariance(Backend::Native);
    #[cfg(feature = "tch")]
    check_thread_count_invariance(Backend::Tch);
}

fn check_thread_count_invariance(backend: Backend) {
    let mut context = TestContext::new(1e-3);
    context.training_config.compute.backend = backend;
    let parent = Some(context.train_epoch(1, None));
    for analysis in [
        None,
        create_variability_analysis(300, 1.0, 0.1),
        Some(Analysis::Accuracy { image_count: 40, trial_count: 70 }),
        Some(Analysis::Shuffle { image_count: 40, trial_count: 70 }),
        Some(Analysis::Saturation {
            neuron_counts: vec![3, 24],
            subset_count: 2,
            train_image_count: 80,
            test_image_count: 40,
            trial_count: 30,
        }),
    ] {
        let task = context.create_task(if analysis.is_some() { 1 } else { 2 }, analysis, parent);
        assert!(context.run_task(&task, 1) == context.run_task(&task, 3), "{:?}", task.payload);
    }
}

#[test]
fn smaller_budget_reduces_band_height_and_then_thread_count() {
    let mut context = TestContext::new(1e-3);
    context.training_config.architecture = build_architecture([512, 512, 3], &[&[4], &[64]], &[0.5, 0.0]);
    let task = context.create_task(0, Some(Analysis::Shuffle { image_count: 20, trial_count: 1000 }), None);
    let task_memory = TaskMemory::new(&task, ExecutionTarget::Native);
    let [large_budget_limits, medium_budget_limits, small_budget_limits] = [64 << 30, 5 << 30, 600 << 20]
        .map(|budget_bytes| {
            let limits = task_memory.select_limits(8, budget_bytes);
            assert!(task_memory.get_peak_bytes(limits) <= budget_bytes, "{limits:?}");
            limits
        });
    assert_eq!(large_budget_limits, ExecutionLimits { thread_count: 8, band_height: None });
    assert!(
        medium_budget_limits.thread_count == 8 && medium_budget_limits.band_height > Some(4),
        "{medium_budget_limits:?}"
    );
    assert!(
        small_budget_limits.thread_count < 8 && small_budget_limits.band_height == Some(4),
        "{small_budget_limits:?}"
    );
}

#[test]
fn task_waits_for_memory_and_oversized_task_is_rejected() {
    let task = TestContext::new(1e-3).create_task(1, None, None);
    let task_memory = TaskMemory::new(&task, ExecutionTarget::Native);
    let (min_worker_bytes, peak_bytes) =
        (task_memory.get_min_worker_bytes(), task_memory.get_peak_bytes(task_memory.select_limits(1, 0)));
    let create_budget = |granted_bytes, share_bytes| {
        Arc::new(MemoryBudget::new(ExecutionTarget::Native, 1, granted_bytes, share_bytes))
    };
    let try_reserve = |budget: &Arc<MemoryBudget>| budget.clone().reserve(&task).now_or_never();

    // Two tasks share one copy of the data set.
    let worker_bytes =
        ExecutionTarget::Native.get_required_worker_bytes(2 * peak_bytes - task_memory.get_dataset_bytes());
    let budget = create_budget(worker_bytes, worker_bytes);
    let [first_reservation, _second_reservation] = [(); 2].map(|()| try_reserve(&budget).unwrap().unwrap());
    let mut third_reservation = pin!(budget.reserve(&task));
    assert!(third_reservation.as_mut().now_or_never().is_none());
    drop(first_reservation);
    assert!(third_reservation.now_or_never().unwrap().is_ok());

    // A task that exceeds the worker's memory share runs exclusively.
    let budget = create_budget(min_worker_bytes, 0);
    let _reservation = try_reserve(&budget).unwrap().unwrap();
    assert!(try_reserve(&budget).is_none());

    let error = try_reserve(&create_budget(min_worker_bytes - 1, 0)).unwrap().err().unwrap();
    assert!(error.to_string().contains("MiB of memory, but this process is granted"), "{error}");
}

#[test]
fn checkpoint_includes_adam_state() {
    let mut context = TestContext::new(1e-3);
    let first_checkpoint = context.train_epoch(1, None);
    let second_checkpoint = context.train_epoch(2, Some(first_checkpoint));
    let optimizer_tensors =
        SafeTensors::deserialize(&context.inputs.0[&second_checkpoint.optimizer_digest]).unwrap();
    assert_eq!(optimizer_tensors.tensor("steps").unwrap().data(), 10u64.to_le_bytes());
    let unrelated_optimizer_digest = context.train_epoch(2, None).optimizer_digest;
    assert_ne!(
        context
            .train_epoch(
                2,
                Some(Checkpoint { optimizer_digest: unrelated_optimizer_digest, ..first_checkpoint })
            )
            .weights_digest,
        second_checkpoint.weights_digest
    );
}

#[test]
fn raw_trials_match_the_measured_statistics() {
    let mut context = TestContext::new(1e-3);
    let parent = Some(context.train_epoch(1, None));
    // More trials than `TRIALS_PER_BLOCK`.
    let task = context.create_task(1, create_variability_analysis(4500, 0.5, 0.2), parent);
    let layer_summaries: Vec<LayerSummary> = codec::decode(&context.run_task(&task, 2).summary).unwrap();
    let mut last_layer_sums = PopulationSums::new(24);
    mcctl_engine::sample_raw_trials(
        &*create_test_backend(Backend::Native, Precision::Auto, 1),
        &task,
        &context.inputs,
        |layer_responses| {
            assert_ne!(layer_responses[1].row(0), layer_responses[1].row(4096), "trials must differ");
            last_layer_sums.add_stimulus(&Moments::from_responses(layer_responses[1]));
            Ok(())
        },
    )
    .unwrap();
    let [raw_statistics, measured_statistics] =
        [&last_layer_sums.summarize(), &layer_summaries[1].population]
            .map(|summary| [summary.fano.value.unwrap(), summary.noise_corr.value.unwrap()]);
    assert!(
        raw_statistics.iter().zip(measured_statistics).all(|(raw, measured)| (raw - measured).abs() < 1e-9),
        "{raw_statistics:?} {measured_statistics:?}"
    );
}

#[test]
fn input_noise_changes_the_stimulus_but_adds_no_variance() {
    let mut context = TestContext::new(1e-3);
    context.training_config.architecture.dropout = vec![0.0; 3];
    let [clean_summary, noisy_summary] = [0.0, 0.5].map(|input_noise| {
        let layer_summaries: Vec<LayerSummary> = codec::decode(
            &context
                .run_task(&context.create_task(0, create_variability_analysis(20, 1.0, input_noise), None), 1)
                .summary,
        )
        .unwrap();
        layer_summaries[0].population.clone()
    });
    assert_eq!((noisy_summary.fano.value, noisy_summary.fano.excluded_count), (None, 5 * 24));
    assert_ne!(clean_summary.nonzero_activity, noisy_summary.nonzero_activity);
}

#[test]
fn divergence_is_a_result_and_cancellation_is_an_error() {
    let mut context = TestContext::new(1e30);
    let (task, progress) = (context.create_task(1, None, None), Progress::default());
    assert_eq!(context.run_task(&task, 1).output, TaskOutput::Diverged);
    progress.cancel();
    assert!(
        mcctl_engine::run_task(
            &*create_test_backend(Backend::Native, Precision::Auto, 1),
            &task,
            &context.inputs,
            &progress
        )
        .unwrap_err()
        .is::<Cancelled>()
    );
}

#[test]
fn imported_weights_are_validated_by_tensor_name() {
    let training_config = TestContext::new(1e-3).training_config;
    let network = Network::new(&training_config.architecture, None);
    let weights = initialize_weights(&network, training_config.seed, training_config.split.fold);
    let encoded_weights = encode_weights(&network, &weights, 0, None).unwrap();
    let decode_modified_weights = |modify_tensors: &dyn Fn(&mut Vec<NamedTensor>)| {
        let to_f64_tensor = |parameter: &&mcctl_model::Parameter| {
            (
                parameter.name.clone(),
                parameter.shape.clone(),
                weights[parameter.range.clone()].iter().map(|&value| value.into()).collect(),
            )
        };
        let mut tensors = network.list_parameters().iter().map(to_f64_tensor).collect();
        modify_tensors(&mut tensors);
        let tensor_bytes = Vec::from_iter(
            tensors
                .iter()
                .map(|tensor| Vec::from_iter(tensor.2.iter().flat_map(|value| value.to_le_bytes()))),
        );
        let views = tensors.iter().zip(&tensor_bytes).map(|(tensor, bytes)| {
            (&tensor.0, TensorView::new(Dtype::F64, tensor.1.clone(), bytes).unwrap())
        });
        decode_weights(&network, &safetensors::serialize(views, None).unwrap())
            .map_err(|error| error.to_string())
    };
    assert_eq!(decode_weights(&network, &encoded_weights).unwrap(), weights);
    assert_eq!(
        decode_modified_weights(&|tensors| tensors
            .iter_mut()
            .for_each(|tensor| tensor.0.insert_str(0, "_orig_mod.module."))),
        Ok(weights.clone())
    );
    assert!(
        decode_modified_weights(&|tensors| _ = tensors.remove(0))
            .unwrap_err()
            .contains("no tensor `conv.0.weight`")
    );
    assert!(
        decode_modified_weights(&|tensors| tensors[0].1.swap(0, 3))
            .unwrap_err()
            .contains("requires [4, 3, 3, 3]")
    );
    assert!(
        decode_modified_weights(&|tensors| tensors[1].2[7] = f64::NAN)
            .unwrap_err()
            .contains("`conv.1.weight` contains NaN")
    );
    assert!(
        decode_modified_weights(&|tensors| tensors.push(("conv.9.bias".into(), vec![1], vec![0.0])))
            .unwrap_err()
            .contains("conv.9.bias")
    );
    assert!(
        decode_weights(&network, &encoded_weights[..encoded_weights.len() - 1])
            .unwrap_err()
            .to_string()
            .contains("not a valid safetensors")
    );
}
