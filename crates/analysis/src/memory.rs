//! Keeps analyses and comparisons within the memory limit of the process.

use anyhow::Context;
use mcctl_spec::memory::get_memory_limit_bytes;
use mcctl_stats::MemoryModel;
use mcctl_stats::factor::MAX_FACTOR_NEURONS;

use crate::error::{Error, MemoryShortage, Result};

/// The memory of the executable and its small allocations.
const BASE_BYTES: usize = 64 << 20;
/// The address space of a new thread's stack and malloc arena.
const NEW_THREAD_BYTES: usize = 70 << 20;

/// Runs `compute` on as many rayon threads as the memory limit allows. Fails if `memory_model` exceeds the limit.
pub fn run_within_memory_limit<T: Send>(
    recording_name: &str,
    memory_model: MemoryModel,
    compute: impl FnOnce() -> T + Send,
) -> Result<T> {
    let max_thread_count = rayon::current_num_threads();
    let thread_count =
        choose_thread_count(recording_name, memory_model, max_thread_count, get_memory_limit_bytes())?;
    if thread_count == max_thread_count {
        return Ok(compute());
    }
    let thread_pool = rayon::ThreadPoolBuilder::new().num_threads(thread_count).build();
    Ok(thread_pool.with_context(|| format!("cannot start {thread_count} threads"))?.install(compute))
}

/// Fails if `required_bytes` exceeds the memory limit.
pub fn check_memory_limit(required_bytes: usize) -> Result<(), MemoryShortage> {
    let limit_bytes = get_memory_limit_bytes();
    if required_bytes <= limit_bytes { Ok(()) } else { Err(MemoryShortage { required_bytes, limit_bytes }) }
}

/// Fails if a comparison that allocates `peak_bytes` exceeds the memory limit.
pub fn check_comparison_memory(peak_bytes: usize) -> Result<(), MemoryShortage> {
    check_memory_limit(BASE_BYTES + peak_bytes)
}

fn choose_thread_count(
    recording_name: &str,
    memory_model: MemoryModel,
    max_thread_count: usize,
    limit_bytes: usize,
) -> Result<usize> {
    // Returns the largest thread count within `limit_bytes`, or else the smallest requirement in bytes.
    let find_thread_count = |memory_model: MemoryModel| {
        let mut min_bytes = usize::MAX;
        for thread_count in (1..=max_thread_count).rev() {
            let new_thread_count = if thread_count == max_thread_count { 0 } else { thread_count };
            let required_bytes = BASE_BYTES
                + new_thread_count * NEW_THREAD_BYTES
                + memory_model.estimate_peak_bytes(thread_count);
            if required_bytes <= limit_bytes {
                return Ok(thread_count);
            }
            min_bytes = min_bytes.min(required_bytes);
        }
        Err(min_bytes)
    };
    find_thread_count(memory_model).map_err(|required_bytes| {
        let subsampled_memory_model = memory_model.with_factor_neuron_count(MAX_FACTOR_NEURONS);
        let alternatives = [
            (subsampled_memory_model, format!("--factor-neurons {MAX_FACTOR_NEURONS}")),
            (memory_model.with_basic(), "--basic".into()),
            (subsampled_memory_model.with_basic(), format!("--basic --factor-neurons {MAX_FACTOR_NEURONS}")),
        ];
        let alternative =
            alternatives.into_iter().find(|(memory_model, _)| find_thread_count(*memory_model).is_ok());
        Error::InsufficientMemory {
            name: recording_name.into(),
            shortage: MemoryShortage { required_bytes, limit_bytes },
            suggested_flags: alternative.map(|(_, flags)| flags),
        }
    })
}

#[cfg(test)]
mod tests {
    use mcctl_spec::random::RngKey;
    use mcctl_stats::{AnalysisOptions, ResponseKind};
    use ndarray::Array2;

    use super::*;

    fn create_memory_model(stimulus_count: usize, trial_count: usize, neuron_count: usize) -> MemoryModel {
        let trials = Array2::from_shape_fn((trial_count, 1), |(trial, _)| 1.0 + trial as f64);
        let responses_by_stimulus =
            vec![trials.broadcast((trial_count, neuron_count)).unwrap(); stimulus_count];
        let options = AnalysisOptions {
            layer: 0,
            factor_neuron_indices: (0..neuron_count).collect(),
            steps: &[],
            response_kind: ResponseKind::Nonnegative,
            is_basic: false,
            key: RngKey(0),
        };
        MemoryModel::new(&responses_by_stimulus, None, &options, false)
    }

    fn choose_thread_count_with_limit(memory_model: MemoryModel, limit_mib: usize) -> Result<usize> {
        choose_thread_count("counts.npy", memory_model, 8, limit_mib << 20)
    }

    #[test]
    fn lower_limit_reduces_threads_then_fails_with_suggested_flags() {
        let memory_model = create_memory_model(2, 1600, 1500);
        assert_eq!(choose_thread_count_with_limit(memory_model, 6000).unwrap(), 8);
        assert!((2..8).contains(&choose_thread_count_with_limit(memory_model, 1500).unwrap()));
        let message = choose_thread_count_with_limit(memory_model, 300).unwrap_err().to_string();
        assert!(
            message.contains("granted 300 MiB") && message.ends_with("--basic --factor-neurons 100"),
            "{message}"
        );
        assert!(
            choose_thread_count_with_limit(memory_model.with_basic().with_factor_neuron_count(100), 300)
                .is_ok()
        );
        assert!(
            choose_thread_count_with_limit(memory_model, 100).unwrap_err().to_string().ends_with("--mem")
        );
    }

    #[test]
    fn largest_recordings_fit_in_2_gib_and_small_recording_in_100_mib() {
        for (memory_model, limit_mib) in [
            (create_memory_model(4, 30, 10_000), 2048),
            (create_memory_model(2, 1_000_000, 5), 2048),
            (create_memory_model(100_000, 4, 20), 2048),
            (create_memory_model(8, 50, 30), 100),
        ] {
            assert!(choose_thread_count_with_limit(memory_model, limit_mib).is_ok(), "{memory_model:?}");
        }
    }
}
