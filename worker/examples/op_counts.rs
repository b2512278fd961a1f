//! Counts the operations in a training step and a sampling pass of the paper's network, on a simulated GPU.

use anyhow::Result;
use mcctl_backend_api::{Backend, EpochInput, Progress, TrainingExample, TrainingState, TrialBatch};
use mcctl_backend_tch::testing::{OpCounts, SimulatedGpu};
use mcctl_backend_tch::{FastPath, TchBackend};
use mcctl_model::Network;
use mcctl_spec::random::RngKey;
use mcctl_spec::settings::Precision;
use mcctl_spec::{Architecture, OptimizerConfig};

const BATCH_SIZE: usize = 32;

fn main() -> Result<()> {
    let images = mcctl_data::generate_grating_dataset().images;
    for (dropout_rate, fast_paths) in itertools::iproduct!([0.5, 0.2], [&[][..], &FastPath::ALL]) {
        let channels = vec![vec![64, 64], vec![128, 128], vec![256, 256]];
        let dropout = vec![dropout_rate, dropout_rate, dropout_rate, dropout_rate, dropout_rate, 0.0];
        let network = Network::new(
            &Architecture {
                input: images.shape,
                class_count: 10,
                channels,
                dropout,
                noise: Default::default(),
            },
            None,
        );
        let backend = TchBackend::new_gpu(
            Box::new(SimulatedGpu { index: 0, memory_bytes: 2 << 30 }),
            Precision::Bf16,
            fast_paths,
        )?;
        let weights = vec![0.01; network.value_count];
        let mut state = TrainingState::new(&network, weights.clone());
        let step_counts = measure_marginal_counts(|step_count| {
            let create_example = |image_index| TrainingExample {
                image_index,
                warp: [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]],
                noise_key: RngKey(0),
            };
            let optimizer = OptimizerConfig { batch_size: BATCH_SIZE, learning_rate: 1e-4, l2: 1e-4 };
            let epoch_input = EpochInput {
                images: images.view(),
                examples: (0..step_count * BATCH_SIZE).map(create_example).collect(),
                optimizer,
            };
            backend.train_epoch(&network, &mut state, &epoch_input, &Progress::default()).map(drop)
        })?;
        let (sampler, stimuli) =
            (backend.create_sampler(&network, &weights)?, images.view().gather_normalized_images(&[0]));
        let chunk_size = sampler.get_batch_size() / 4;
        let pass_counts = measure_marginal_counts(|pass_count| {
            sampler
                .sample_logits(&TrialBatch {
                    images: stimuli.view(),
                    noise_keys: &[RngKey(0)],
                    trial_range: 0..pass_count * chunk_size,
                })
                .map(drop)
        })?;
        let (status_label, variant_name) = (
            if step_counts.host_read_count + pass_counts.host_read_count == 0 { "ok" } else { "FAILED" },
            if fast_paths.is_empty() { "unfused" } else { "fused" },
        );
        println!(
            "{status_label:7}{variant_name}, dropout {dropout_rate}: a training step has {} operations and {} host reads; \
             a sampling pass has {} operations and {} host reads",
            step_counts.operation_count,
            step_counts.host_read_count,
            pass_counts.operation_count,
            pass_counts.host_read_count
        );
        anyhow::ensure!(status_label == "ok", "an inner loop reads from the device");
    }
    Ok(())
}

/// Returns the counts of one iteration without setup costs: those of three iterations minus those of two.
fn measure_marginal_counts(mut run_iterations: impl FnMut(usize) -> Result<()>) -> Result<OpCounts> {
    run_iterations(1)?;
    let [two_iteration_counts, three_iteration_counts] =
        [OpCounts::measure(|| run_iterations(2))?, OpCounts::measure(|| run_iterations(3))?];
    anyhow::ensure!(
        two_iteration_counts.host_read_count > 0,
        "the host read counter missed the download of the results"
    );
    Ok(OpCounts {
        operation_count: three_iteration_counts.operation_count - two_iteration_counts.operation_count,
        host_read_count: three_iteration_counts.host_read_count - two_iteration_counts.host_read_count,
    })
}
