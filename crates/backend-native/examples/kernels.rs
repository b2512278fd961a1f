//! Single-core benchmark of the native back end on the paper's network, for each supported GEMM kernel. The
//! optional argument is the noise kind (default: dropout).

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mcctl_backend_api::{
    Backend, EpochInput, ImagesView, OptimizerConfig, Progress, TrainingExample, TrainingState, TrialBatch,
};
use mcctl_backend_native::{GemmKernel, NativeBackend, list_gemm_kernels};
use mcctl_model::{Architecture, Choice, ImageShape, Network, NoiseKind, RegionPlan};
use mcctl_random::RngKey;

const TRIAL_COUNT: usize = 256;
const EXAMPLE_COUNT: usize = 640;
const MEASUREMENT_DURATION: Duration = Duration::from_secs(3);
/// The ratio of direct convolution's multiply-adds to Winograd's.
const WINOGRAD_SPEEDUP: f64 = 4.0;

fn main() -> Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global()?;
    let noise_name = std::env::args().nth(1).unwrap_or(NoiseKind::default().as_str().into());
    let &(_, noise_kind) =
        NoiseKind::VARIANTS.iter().find(|variant| variant.0 == noise_name).context("unknown noise kind")?;
    list_gemm_kernels()
        .into_iter()
        .filter(|gemm_kernel| gemm_kernel.is_vectorized())
        .try_for_each(|gemm_kernel| run_benchmarks(gemm_kernel, noise_kind))
}

fn run_benchmarks(gemm_kernel: GemmKernel, noise_kind: NoiseKind) -> Result<()> {
    let shape = ImageShape { height: 32, width: 32, channel_count: 3 };
    let pixels = (0..EXAMPLE_COUNT * shape.value_count())
        .map(|index| RngKey(3).random_u64(index as u64) as u8)
        .collect();
    let labels = Vec::from_iter((0..10).cycle().take(EXAMPLE_COUNT));
    let images = ImagesView { shape, pixels: &pixels, labels: &labels };
    let channels = vec![vec![64, 64], vec![128, 128], vec![256, 256]];
    let dropout = vec![0.5, 0.5, 0.5, 0.5, 0.5, 0.0];
    let network = Network::new(
        &Architecture { input: images.shape, class_count: 10, channels, dropout, noise: noise_kind },
        None,
    );
    let mut weights = Vec::from_iter(
        (0..network.value_count).map(|index| 0.05 * RngKey(1).uniform_signed(index as u64) as f32),
    );
    for block in &network.blocks {
        [&block.scale, &block.running_variance]
            .iter()
            .for_each(|parameter| weights[parameter.range.clone()].fill(1.0));
    }
    let backend = NativeBackend::new(gemm_kernel, 1);
    let (sampler, input_batch) =
        (backend.create_sampler(&network, &weights)?, images.gather_normalized_images(&[0]));
    let trials =
        TrialBatch { images: input_batch.view(), noise_keys: &[RngKey(2)], trial_range: 0..TRIAL_COUNT };
    let mut state = TrainingState::new(&network, weights);
    let create_example = |image_index| TrainingExample {
        image_index,
        warp: [[0.9, 0.1, 0.1], [-0.1, 0.9, 0.0]],
        noise_key: RngKey(image_index as u64),
    };
    let optimizer = OptimizerConfig { batch_size: 32, learning_rate: 1e-4, l2: 1e-4 };
    let epoch = EpochInput { images, examples: (0..EXAMPLE_COUNT).map(create_example).collect(), optimizer };

    let count_stochastic_macs =
        |plan: RegionPlan| plan.count_multiply_adds(&network, |source| network.is_stochastic(source));
    let (center_mac_count, full_mac_count) = (
        count_stochastic_macs(RegionPlan::from_center_receptive_field(&network)),
        count_stochastic_macs(RegionPlan::full(&network)),
    );
    let stem_mac_count =
        RegionPlan::full(&network).count_multiply_adds(&network, |source| !network.is_stochastic(source));
    let peak_throughput = gemm_kernel.measure_peak_throughput();
    println!(
        "info   {gemm_kernel}: peak of {:.0} billion multiply-adds per second per core",
        peak_throughput / 1e9
    );
    for (benchmark_name, mac_count, seconds_per_item) in [
        (
            "center units",
            center_mac_count,
            measure_min_seconds(TRIAL_COUNT, || sampler.sample_center_units(&trials))?,
        ),
        ("logits", full_mac_count, measure_min_seconds(TRIAL_COUNT, || sampler.sample_logits(&trials))?),
        (
            "training",
            3 * full_mac_count + 2 * stem_mac_count,
            measure_min_seconds(EXAMPLE_COUNT, || {
                backend.train_epoch(&network, &mut state, &epoch, &Progress::default())
            })?,
        ),
    ] {
        let peak_fraction = mac_count as f64 / WINOGRAD_SPEEDUP / seconds_per_item / peak_throughput;
        println!(
            "info     {benchmark_name}: {:.0} microseconds, {:.0}% of peak",
            1e6 * seconds_per_item,
            100.0 * peak_fraction
        );
    }
    Ok(())
}

/// Returns seconds per item for the fastest run, which is least affected by other processes.
fn measure_min_seconds<T>(item_count: usize, mut operation: impl FnMut() -> Result<T>) -> Result<f64> {
    let (measurement_start_time, mut min_duration) = (Instant::now(), Duration::MAX);
    while measurement_start_time.elapsed() < MEASUREMENT_DURATION {
        let start_time = Instant::now();
        operation()?;
        min_duration = min_duration.min(start_time.elapsed());
    }
    Ok(min_duration.as_secs_f64() / item_count as f64)
}
