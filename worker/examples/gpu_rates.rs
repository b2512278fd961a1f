//! Benchmarks the GPU back end on the paper's network, without the scheduler or statistics, in the same way
//! as the baseline times its inner loops. Prints trials or images per second for each baseline workload.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mcctl_backend_api::{EpochInput, Progress, TrainingExample, TrainingState, TrialBatch};
use mcctl_model::Network;
use mcctl_spec::random::RngKey;
use mcctl_spec::settings::{Compute, Device};
use mcctl_spec::{Architecture, OptimizerConfig};
use mcctl_worker::{GpuOptions, create_backends};
use rayon::ThreadPoolBuilder;

const FOLD_COUNT: usize = 6;
const SAMPLING_STREAM_COUNT: usize = 8;
const TRIAL_COUNT: usize = 4000;
const BATCH_SIZE: usize = 32;

fn main() -> Result<()> {
    // A fast path that fails its self-test is reported as a warning.
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(std::io::stderr).init();
    let duration =
        Duration::try_from_secs_f64(std::env::args().nth(1).context("usage: gpu_rates SECONDS")?.parse()?)?;
    let compute = Compute { device: Device::Cuda, ..Default::default() };
    let backend =
        create_backends(compute, 1, GpuOptions { gpu_index: Some(0), use_fast_paths: true })?.remove(0);
    // A simulated GPU runs a minimal workload, as a smoke test.
    let (step_count, trial_count) =
        if backend.get_hardware().device == "cuda" { (1562, TRIAL_COUNT) } else { (1, 4) };

    let images = mcctl_data::generate_grating_dataset().images;
    let (channels, dropout_rates) =
        (vec![vec![64, 64], vec![128, 128], vec![256, 256]], vec![0.5, 0.5, 0.5, 0.5, 0.5, 0.0]);
    let architecture = Architecture {
        input: images.shape,
        class_count: 10,
        channels,
        dropout: dropout_rates,
        noise: Default::default(),
    };
    let network = Network::new(&architecture, None);
    // Random weights, because zeros draw less power and so would overstate the GPU's speed.
    let mut weights = Vec::from_iter(
        (0..network.value_count).map(|index| 0.05 * RngKey(1).uniform_signed(index as u64) as f32),
    );
    for block in &network.blocks {
        [&block.scale, &block.running_variance]
            .iter()
            .for_each(|vector| weights[vector.range.clone()].fill(1.0));
    }

    let train_epoch = || {
        let warp = [[1.0, 0.0, 0.1], [0.0, 1.0, 0.1]];
        let create_example = |index| TrainingExample {
            image_index: index % images.image_count(),
            warp,
            noise_key: RngKey(2).fold_in(index),
        };
        let optimizer = OptimizerConfig { batch_size: BATCH_SIZE, learning_rate: 1e-4, l2: 1e-4 };
        let epoch_input = EpochInput {
            images: images.view(),
            examples: (0..step_count * BATCH_SIZE).map(create_example).collect(),
            optimizer,
        };
        backend
            .train_epoch(
                &network,
                &mut TrainingState::new(&network, weights.clone()),
                &epoch_input,
                &Progress::default(),
            )
            .map(drop)
    };
    let (sampler, stimuli) =
        (backend.create_sampler(&network, &weights)?, images.view().gather_normalized_images(&[0]));
    let trial_batch =
        TrialBatch { images: stimuli.view(), noise_keys: &[RngKey(3)], trial_range: 0..trial_count };
    let rates = serde_json::json!({
        "train-one": measure_rate(1, step_count * BATCH_SIZE, duration, &train_epoch)?,
        "train-tuned": measure_rate(FOLD_COUNT, step_count * BATCH_SIZE, duration, &train_epoch)?,
        "centres-tuned": measure_rate(SAMPLING_STREAM_COUNT, trial_count, duration, &|| sampler.sample_center_units(&trial_batch).map(drop))?,
        "logits-tuned": measure_rate(SAMPLING_STREAM_COUNT, trial_count, duration, &|| sampler.sample_logits(&trial_batch).map(drop))?,
    });
    println!("{rates}");
    Ok(())
}

/// Returns items per second when each thread repeats `operation` for `duration`, after one warm-up run.
fn measure_rate(
    thread_count: usize,
    item_count: usize,
    duration: Duration,
    operation: &(dyn Fn() -> Result<()> + Sync),
) -> Result<f64> {
    let pool = ThreadPoolBuilder::new().num_threads(thread_count).build()?;
    pool.broadcast(|_| operation()).into_iter().collect::<Result<()>>()?;
    let start_time = Instant::now();
    let run_until_deadline = || {
        let results = std::iter::from_fn(|| (start_time.elapsed() < duration).then(operation));
        results.map(|result| result.map(|()| item_count)).sum::<Result<usize>>()
    };
    let total_item_count = pool.broadcast(|_| run_until_deadline()).into_iter().sum::<Result<usize>>()?;
    Ok((total_item_count as f64 / start_time.elapsed().as_secs_f64()).round())
}
