//! Counts the operations and device-to-host reads of a workload on the simulated GPU.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

static KERNEL_LAUNCH_COUNT: AtomicU64 = AtomicU64::new(0);
static DOWNLOAD_COUNT: AtomicU64 = AtomicU64::new(0);

#[expect(unsafe_code)]
unsafe extern "C" {
    safe fn mcctl_read_op_counts(counts: &mut [u64; 2]);
}

/// Operation counts, summed over all threads of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpCounts {
    /// libtorch operations other than views, plus fused kernel launches.
    pub operation_count: u64,
    /// Scalars and arrays copied from the device to the host.
    pub host_read_count: u64,
}

impl OpCounts {
    /// Runs `operation` and returns its counts. The first call installs a libtorch callback that slows all
    /// later operations.
    pub fn measure(operation: impl FnOnce() -> Result<()>) -> Result<Self> {
        let before = Self::read_counters();
        operation()?;
        let after = Self::read_counters();
        Ok(Self {
            operation_count: after.operation_count - before.operation_count,
            host_read_count: after.host_read_count - before.host_read_count,
        })
    }

    fn read_counters() -> Self {
        let mut counts = [0; 2];
        mcctl_read_op_counts(&mut counts);
        Self {
            operation_count: counts[0] + KERNEL_LAUNCH_COUNT.load(Relaxed),
            host_read_count: counts[1] + DOWNLOAD_COUNT.load(Relaxed),
        }
    }
}

/// Counts one fused kernel launch.
pub fn record_kernel_launch() {
    KERNEL_LAUNCH_COUNT.fetch_add(1, Relaxed);
}

/// Counts one device-to-host array copy.
pub fn record_download() {
    DOWNLOAD_COUNT.fetch_add(1, Relaxed);
}
