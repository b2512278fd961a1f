//! Tests the GPU code paths on a simulated GPU, with fault injection.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};

use anyhow::{Result, bail, ensure};
use mcctl_backend_api::{
    Backend, EpochInput, GpuUsage, Progress, TrainingExample, TrainingState, TrialBatch,
};
use mcctl_backend_tch::accelerator::{Accelerator, DeviceInfo, GraphReplay, Kernel, KernelLaunch};
use mcctl_backend_tch::testing::SimulatedGpu;
use mcctl_backend_tch::{ContextPoisoned, FastPath, TchBackend};
use mcctl_data::LabeledImages;
use mcctl_model::Network;
use mcctl_spec::random::RngKey;
use mcctl_spec::settings::{NoiseKind, Precision};
use mcctl_spec::{Architecture, OptimizerConfig};
use ndarray::{Array2, Array3};

use crate::{build_architecture, create_test_backend, generate_weights};

const SIMULATED_GPU: SimulatedGpu = SimulatedGpu { index: 0, memory_bytes: 2 << 30 };
const OUT_OF_MEMORY_MESSAGE: &str = "CUDA out of memory. Tried to allocate 2.00 GiB";

#[derive(Clone, Copy, Debug, PartialEq)]
enum AcceleratorCall {
    RunOnStream,
    Launch(Kernel, usize),
    Capture,
    Replay,
}

/// A simulated GPU whose `fault_hook` can fail a call, or skip it by returning `false`. The hook also
/// receives the number of active streams.
struct FaultyGpu<F> {
    fault_hook: F,
    active_stream_count: AtomicUsize,
}

impl<F: Fn(AcceleratorCall, usize) -> Result<bool> + Clone + Send + Sync + 'static> Accelerator
    for FaultyGpu<F>
{
    fn get_device_info(&self) -> DeviceInfo {
        SIMULATED_GPU.get_device_info()
    }

    fn get_usage(&self) -> Option<GpuUsage> {
        None
    }

    fn run_on_stream(&self, _: bool, operation: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let result = (self.fault_hook)(
            AcceleratorCall::RunOnStream,
            self.active_stream_count.fetch_add(1, SeqCst) + 1,
        )
        .and_then(|_| operation());
        self.active_stream_count.fetch_sub(1, SeqCst);
        result
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn launch_kernel(&self, launch: KernelLaunch) -> Result<()> {
        let call = AcceleratorCall::Launch(launch.kernel(), launch.row_count());
        if (self.fault_hook)(call, self.active_stream_count.load(SeqCst))? {
            SIMULATED_GPU.launch_kernel(launch)
        } else {
            Ok(())
        }
    }

    fn capture_graph<'a>(&self, step: &'a dyn Fn() -> Result<()>) -> Result<GraphReplay<'a>> {
        (self.fault_hook)(AcceleratorCall::Capture, 1)?;
        let fault_hook = self.fault_hook.clone();
        Ok(Box::new(move || if fault_hook(AcceleratorCall::Replay, 1)? { step() } else { Ok(()) }))
    }

    fn release_cached_memory(&self) -> Result<()> {
        Ok(())
    }
}

/// Returns a back end on the simulated GPU, and asserts that every supported fast path is enabled.
pub fn create_fused_backend(precision: Precision) -> TchBackend {
    let backend = TchBackend::new_gpu(Box::new(SIMULATED_GPU), precision, &FastPath::ALL).unwrap();
    let expected_fast_paths = ["masks", "epilogue", "convolution", "norm", "adam", "graphs"];
    let expected_fast_paths =
        expected_fast_paths.into_iter().filter(|&path| path != "convolution" || precision == Precision::Bf16);
    assert_eq!(backend.get_gpu_state().unwrap().fast_paths, Vec::from_iter(expected_fast_paths));
    backend
}

fn create_faulty_backend(
    fault_hook: impl Fn(AcceleratorCall, usize) -> Result<bool> + Clone + Send + Sync + 'static,
) -> Result<TchBackend> {
    TchBackend::new_gpu(
        Box::new(FaultyGpu { fault_hook, active_stream_count: AtomicUsize::new(0) }),
        Precision::F32,
        &FastPath::ALL,
    )
}

/// Returns a back end on which `fault_hook` takes effect only after the self-tests.
fn create_backend_with_delayed_faults(
    fault_hook: impl Fn(AcceleratorCall, usize) -> Result<bool> + Send + Sync + 'static,
) -> TchBackend {
    let (fault_hook, is_enabled) = (Arc::new(fault_hook), Arc::new(AtomicUsize::new(0)));
    let enable_flag = is_enabled.clone();
    let backend = create_faulty_backend(move |call, stream_count| {
        if is_enabled.load(SeqCst) > 0 { fault_hook(call, stream_count) } else { Ok(true) }
    });
    enable_flag.store(1, SeqCst);
    backend.unwrap()
}

fn create_fixture() -> (Network, LabeledImages) {
    let network = Network::new(&build_architecture([8, 8, 3], &[&[8, 9], &[16]], &[0.5, 0.2, 0.0]), None);
    let pixels =
        (0..43 * network.input.value_count()).map(|index| RngKey(2).random_u64(index as u64) as u8).collect();
    let images = LabeledImages {
        shape: network.input,
        pixels,
        labels: (0..43).map(|index| index % 3).collect(),
        test_image_count: 0,
    };
    (network, images)
}

/// Returns the trained weights as bit patterns, so that NaNs compare equal.
fn train_epoch(backend: &dyn Backend, learning_rate: f64) -> Result<Vec<u32>> {
    let (network, images) = create_fixture();
    let mut state = TrainingState::new(&network, generate_weights(&network));
    let create_example = |image_index| TrainingExample {
        image_index,
        warp: [[1.0, 0.0, 0.1], [0.0, 1.0, 0.0]],
        noise_key: RngKey(image_index as u64),
    };
    let optimizer = OptimizerConfig { batch_size: 4, learning_rate, l2: 1e-4 };
    let epoch_input =
        EpochInput { images: images.view(), examples: (0..43).map(create_example).collect(), optimizer };
    backend.train_epoch(&network, &mut state, &epoch_input, &Progress::default())?;
    assert_eq!(state.step_count, 11);
    Ok(state.weights.iter().map(|weight| weight.to_bits()).collect())
}

fn sample_outputs(backend: &dyn Backend) -> Result<Vec<Array3<f32>>> {
    let (network, images) = create_fixture();
    let (sampler, stimuli) = (
        backend.create_sampler(&network, &generate_weights(&network))?,
        images.view().gather_normalized_images(&[0, 1]),
    );
    let trial_batch =
        TrialBatch { images: stimuli.view(), noise_keys: &[RngKey(3), RngKey(4)], trial_range: 0..50 };
    let permutations = Array2::from_shape_fn((50, network.last_block().feature_map.value_count()), |index| {
        ((index.0 + index.1) % 50) as i16
    });
    let shuffled_logits = sampler.create_shuffler(permutations.view())?.sample_logits(&trial_batch)?.shuffled;
    Ok([
        sampler.sample_center_units(&trial_batch)?,
        vec![sampler.sample_logits(&trial_batch)?, shuffled_logits],
    ]
    .concat())
}

fn is_close(actual: &[Array3<f32>], expected: &[Array3<f32>]) -> bool {
    actual.len() == expected.len()
        && actual
            .iter()
            .zip(expected)
            .all(|(actual, expected)| (actual - expected).iter().all(|difference| difference.abs() < 1e-4))
}

fn train_concurrently(backend: &dyn Backend, learning_rates: [f64; 4]) -> [Vec<u32>; 4] {
    std::thread::scope(|scope| {
        let sampling_thread = scope.spawn(|| sample_outputs(backend).unwrap());
        let trained_weights = learning_rates
            .map(|learning_rate| scope.spawn(move || train_epoch(backend, learning_rate).unwrap()))
            .map(|handle| handle.join().unwrap());
        assert!(is_close(
            &sampling_thread.join().unwrap(),
            &sample_outputs(&create_fused_backend(Precision::F32)).unwrap()
        ));
        trained_weights
    })
}

/// Returns a hook that makes the first four streams start simultaneously.
fn create_start_barrier() -> impl Fn(AcceleratorCall) + Send + Sync {
    let (barrier, call_count) = (Barrier::new(4), AtomicUsize::new(0));
    move |call| {
        _ = (call == AcceleratorCall::RunOnStream && call_count.fetch_add(1, SeqCst) < 4)
            .then(|| barrier.wait())
    }
}

#[test]
fn concurrent_training_matches_sequential_even_if_one_network_diverges() {
    let (learning_rates, wait_at_barrier) = ([1e-3, 1e30, 1e-2, 1e-3], create_start_barrier());
    let concurrent_weights = train_concurrently(
        &create_backend_with_delayed_faults(move |call, _| Ok((wait_at_barrier(call), true).1)),
        learning_rates,
    );
    assert_eq!(
        concurrent_weights,
        learning_rates
            .map(|learning_rate| train_epoch(&create_fused_backend(Precision::F32), learning_rate).unwrap())
    );
    assert!(
        concurrent_weights[1].iter().any(|&bits| !f32::from_bits(bits).is_finite())
            && concurrent_weights[0] != concurrent_weights[2]
    );
}

/// With identity weights, the second layer's center units equal the first layer's mask.
#[test]
fn kernel_masks_are_bit_identical_to_native_masks() {
    let masks_only_backend =
        TchBackend::new_gpu(Box::new(SIMULATED_GPU), Precision::F32, &[FastPath::Masks]).unwrap();
    let backends =
        [create_fused_backend(Precision::F32), create_fused_backend(Precision::Bf16), masks_only_backend];
    let noise_kinds = [NoiseKind::Dropout, NoiseKind::Channel];
    for (noise, dropout_rate, channel_count) in
        itertools::iproduct!(noise_kinds, [0.5, 0.2, 1.0 / 65_536.0, 0.999], [5, 64, 136])
    {
        let architecture =
            build_architecture([3, 5, 1], &[&[channel_count, channel_count]], &[dropout_rate, 0.0]);
        let network = Network::new(&Architecture { noise, ..architecture }, None);
        let (mut weights, [first_block, second_block]) =
            (vec![0.0; network.value_count], [0, 1].map(|index| &network.blocks[index]));
        weights[first_block.shift.range.clone()].fill(1.0);
        (0..channel_count).for_each(|channel| {
            weights[second_block.kernel.range.start + (channel * channel_count + channel) * 9 + channel % 9] =
                1.0
        });
        let stimuli = ndarray::Array4::zeros((1, 3, 5, 1));
        let get_keep_mask = |backend: &dyn Backend| {
            let trial_batch =
                TrialBatch { images: stimuli.view(), noise_keys: &[RngKey(7)], trial_range: 0..1500 };
            backend.create_sampler(&network, &weights).unwrap().sample_center_units(&trial_batch).unwrap()[1]
                .mapv(|value| value > 0.0)
        };
        let expected =
            get_keep_mask(&*create_test_backend(mcctl_spec::settings::Backend::Native, Precision::F32, 1));
        assert!((expected.mapv(f64::from).mean().unwrap() - (1.0 - dropout_rate)).abs() < 0.02);
        for backend in &backends {
            assert!(
                get_keep_mask(backend) == expected,
                "{noise:?} at {dropout_rate}, {channel_count} channels"
            );
        }
    }
}

#[test]
fn failing_or_mismatching_fast_path_falls_back_to_unfused() {
    type FaultPredicate = fn(AcceleratorCall) -> bool;
    const WITHOUT_NORM: &[&str] = &["masks", "epilogue", "adam", "graphs"];
    let cases: [(FaultPredicate, &[&str]); 10] = [
        (
            |call| matches!(call, AcceleratorCall::Launch(Kernel::GenerateMask, _)),
            &["epilogue", "norm", "adam", "graphs"],
        ),
        (|call| matches!(call, AcceleratorCall::Launch(Kernel::Epilogue, _)), &["adam", "graphs"]),
        (|call| matches!(call, AcceleratorCall::Launch(Kernel::Moments, _)), WITHOUT_NORM),
        (|call| matches!(call, AcceleratorCall::Launch(Kernel::NormCoefficients, _)), WITHOUT_NORM),
        (|call| matches!(call, AcceleratorCall::Launch(Kernel::GradientSums, _)), WITHOUT_NORM),
        (|call| matches!(call, AcceleratorCall::Launch(Kernel::NormGradients, _)), WITHOUT_NORM),
        (|call| matches!(call, AcceleratorCall::Launch(Kernel::NormBackward, _)), WITHOUT_NORM),
        (
            |call| matches!(call, AcceleratorCall::Launch(Kernel::Adam, _)),
            &["masks", "epilogue", "norm", "graphs"],
        ),
        (|call| call == AcceleratorCall::Replay, &["masks", "epilogue", "norm", "adam"]),
        (|call| call != AcceleratorCall::RunOnStream, &[]),
    ];
    let expected = sample_outputs(&TchBackend::new_cpu(Precision::F32).unwrap()).unwrap();
    for ((should_fail, expected_fast_paths), is_silent) in itertools::iproduct!(cases, [false, true]) {
        let backend = create_faulty_backend(move |call, _| {
            if !should_fail(call) || is_silent { Ok(!should_fail(call)) } else { bail!("injected") }
        })
        .unwrap();
        assert_eq!(backend.get_gpu_state().unwrap().fast_paths, expected_fast_paths, "silent: {is_silent}");
        assert!(is_close(&sample_outputs(&backend).unwrap(), &expected));
        assert!(
            train_epoch(&backend, 1e-3).unwrap().into_iter().all(|bits| f32::from_bits(bits).is_finite())
        );
    }
}

#[test]
fn fast_path_is_disabled_if_its_reference_run_fails() {
    let stream_count = Arc::new(AtomicUsize::new(0));
    let backend = create_faulty_backend(move |call, _| {
        ensure!(call != AcceleratorCall::RunOnStream || stream_count.fetch_add(1, SeqCst) > 0, "injected");
        Ok(true)
    });
    assert_eq!(backend.unwrap().get_gpu_state().unwrap().fast_paths, ["epilogue", "norm", "adam", "graphs"]);
}

#[test]
fn error_identifies_the_fast_path_that_poisons_the_context() {
    let poisoning_launch_count = Arc::new(AtomicUsize::new(0));
    let result = create_faulty_backend(move |call, _| {
        poisoning_launch_count
            .fetch_add(matches!(call, AcceleratorCall::Launch(Kernel::Adam, _)).into(), SeqCst);
        ensure!(
            poisoning_launch_count.load(SeqCst) == 0,
            "CUDA error: an illegal memory access was encountered"
        );
        Ok(true)
    });
    assert!(matches!(result.err().unwrap().downcast_ref(), Some(ContextPoisoned(FastPath::Adam))));
}

#[test]
fn gpu_is_rejected_if_the_unfused_path_fails() {
    let error = create_faulty_backend(|_, _| bail!("CUDA error: misaligned address")).err().unwrap();
    assert!(format!("{error:#}").contains("cannot use the GPU: CUDA error: misaligned"), "{error:#}");
}

#[test]
fn graph_capture_failure_falls_back_to_eager_execution() {
    let backend = create_backend_with_delayed_faults(|call, _| {
        if call == AcceleratorCall::Capture { bail!("injected") } else { Ok(true) }
    });
    assert_eq!(
        train_epoch(&backend, 1e-3).unwrap(),
        train_epoch(&create_fused_backend(Precision::F32), 1e-3).unwrap()
    );
    assert_eq!(backend.get_gpu_state().unwrap().fast_paths, ["masks", "epilogue", "norm", "adam"]);
}

#[test]
fn out_of_memory_reduces_training_slots_and_changes_no_result() {
    let (wait_at_barrier, launch_count) = (create_start_barrier(), AtomicUsize::new(0));
    let backend = create_backend_with_delayed_faults(move |call, stream_count| {
        wait_at_barrier(call);
        // Fails after 20 launches, so that failures also occur in the middle of an epoch.
        ensure!(
            stream_count < 2
                || call == AcceleratorCall::RunOnStream
                || launch_count.fetch_add(1, SeqCst) < 20,
            OUT_OF_MEMORY_MESSAGE
        );
        Ok(true)
    });
    assert_eq!(backend.get_gpu_state().unwrap().training_slot_count, 2);
    let learning_rates = [1e-3, 2e-3, 3e-3, 4e-3];
    assert_eq!(
        train_concurrently(&backend, learning_rates),
        learning_rates
            .map(|learning_rate| train_epoch(&create_fused_backend(Precision::F32), learning_rate).unwrap())
    );
    assert_eq!(backend.get_gpu_state().unwrap().training_slot_count, 1);
}

#[test]
fn out_of_memory_reduces_chunk_size_but_not_batch_size() {
    let create_limited_backend = |max_row_count: usize| {
        create_backend_with_delayed_faults(move |call, _| match call {
            AcceleratorCall::Launch(_, row_count) if row_count > max_row_count => {
                bail!(OUT_OF_MEMORY_MESSAGE)
            }
            _ => Ok(true),
        })
    };
    let limited_backend = create_limited_backend(3);
    assert!(is_close(
        &sample_outputs(&limited_backend).unwrap(),
        &sample_outputs(&create_fused_backend(Precision::F32)).unwrap()
    ));
    assert_eq!(
        limited_backend.get_gpu_state().unwrap().training_slot_count,
        2,
        "a failure at concurrency 1 must not reduce the limit"
    );
    for error in [
        train_epoch(&create_limited_backend(3), 1e-3).unwrap_err(),
        sample_outputs(&create_limited_backend(0)).unwrap_err(),
    ] {
        assert!(format!("{error:#}").contains("out of memory at concurrency 1"), "{error:#}");
    }
}
