//! This process's memory limit and memory usage.

use rustix::process::{Resource, getrlimit};
use sysinfo::{MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// Returns the minimum of physical memory, the cgroup's limit, the Slurm allocation and the resource
/// limits. It is the total for this process, and includes what is already allocated.
pub fn get_memory_limit_bytes() -> usize {
    get_memory_limit_bytes_per_process(1)
}

/// Like [`get_memory_limit_bytes`], for one of `process_count` processes in the same cgroup or job.
/// Resource limits apply to each process, so they are not divided.
pub fn get_memory_limit_bytes_per_process(process_count: usize) -> usize {
    let pid = Pid::from_u32(std::process::id());
    let system = System::new().ok().map(|mut system| {
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let refresh_kind = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, refresh_kind);
        system
    });
    let process = system.as_ref().and_then(|system| system.process(pid));
    let shared_limits = [
        system.as_ref().map(System::total_memory).filter(|&bytes| bytes > 0),
        process.and_then(|process| process.cgroup_limits()).map(|limits| limits.total_memory),
        get_slurm_limit_bytes(|name| std::env::var(name).ok()?.parse().ok()),
    ];
    // Resource limits also count address space that libraries, stacks and malloc arenas reserve but never use.
    let get_resource_limit = |resource, status_field| {
        let reserved_bytes = read_status_bytes(status_field).saturating_sub(get_allocated_bytes());
        Some(getrlimit(resource).current?.saturating_sub(reserved_bytes as u64))
    };
    let resource_limits =
        [get_resource_limit(Resource::Data, "VmData:"), get_resource_limit(Resource::As, "VmSize:")];
    let per_process_limits =
        shared_limits.into_iter().flatten().map(|bytes| bytes / process_count.max(1) as u64);
    per_process_limits
        .chain(resource_limits.into_iter().flatten())
        .min()
        .map_or(usize::MAX, |bytes| bytes as usize)
}

/// Returns this process's resident anonymous memory.
pub fn get_allocated_bytes() -> usize {
    read_status_bytes("RssAnon:")
}

/// Formats the end of an error message, such as `requires 512 MiB of memory, but this process is granted
/// 300 MiB`. `required_bytes` is rounded up and `limit_bytes` down, so unequal sizes never format as equal.
pub fn format_insufficient_memory(required_bytes: usize, limit_bytes: usize) -> String {
    let (required_mib, limit_mib) = (required_bytes.div_ceil(1 << 20), limit_bytes >> 20);
    format!("requires {required_mib} MiB of memory, but this process is granted {limit_mib} MiB")
}

fn read_status_bytes(field: &str) -> usize {
    let status_text = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status_text
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")?.trim().parse().ok());
    kib.unwrap_or(0) << 10
}

/// Some sites enforce `--mem` by polling, with no cgroup. `--mem=0` allocates all of the node's memory.
fn get_slurm_limit_bytes(get_variable: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let compute_from_cpus =
        || get_variable("SLURM_MEM_PER_CPU")?.checked_mul(get_variable("SLURM_CPUS_ON_NODE")?);
    let compute_from_gpus =
        || get_variable("SLURM_MEM_PER_GPU")?.checked_mul(get_variable("SLURM_GPUS_ON_NODE")?);
    let mib = get_variable("SLURM_MEM_PER_NODE").or_else(compute_from_cpus).or_else(compute_from_gpus)?;
    mib.checked_mul(1 << 20).filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requirement_one_byte_over_limit_formats_as_different_mib_values() {
        let expected = "requires 301 MiB of memory, but this process is granted 300 MiB";
        assert_eq!(format_insufficient_memory((300 << 20) + 1, 300 << 20), expected);
    }

    #[test]
    fn slurm_memory_limit_is_read_per_node_cpu_or_gpu() {
        let get_mib = |variables: &[(&str, u64)]| {
            let get_variable = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1);
            get_slurm_limit_bytes(get_variable).map(|bytes| bytes >> 20)
        };
        assert_eq!(get_mib(&[("SLURM_MEM_PER_NODE", 8192), ("SLURM_CPUS_ON_NODE", 4)]), Some(8192));
        assert_eq!(get_mib(&[("SLURM_MEM_PER_CPU", 500), ("SLURM_CPUS_ON_NODE", 4)]), Some(2000));
        assert_eq!(get_mib(&[("SLURM_MEM_PER_GPU", 700), ("SLURM_GPUS_ON_NODE", 2)]), Some(1400));
        assert_eq!(get_mib(&[("SLURM_MEM_PER_NODE", 0)]), None);
        assert_eq!(get_mib(&[("SLURM_CPUS_ON_NODE", 4)]), None);
    }
}
