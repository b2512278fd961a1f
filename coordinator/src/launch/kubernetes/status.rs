//! Derives a Job's state from its pod, because the Job's own status omits image pull errors and OOM kills.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{ContainerStateWaiting, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use mcctl_spec::settings::Cluster;

use crate::launch::launcher::{AllocationState, ExitReason};

/// Image pull errors are treated as transient for this long, because a registry may be briefly unavailable.
const IMAGE_PULL_TIMEOUT_SECONDS: i64 = 45;

/// Returns the state of `job`, based on the newest of `pods` that has an owner reference to it.
pub fn get_job_state(job: &Job, pods: &[Pod], cluster: &Cluster) -> AllocationState {
    let job_name = job.name_any();
    let job_pods =
        pods.iter().filter(|pod| pod.owner_references().iter().any(|owner| owner.name == job_name));
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let has_ended = conditions
        .any(|condition| ["Complete", "Failed"].contains(&&*condition.type_) && condition.status == "True");
    match job_pods.max_by_key(|pod| pod.creation_timestamp()).map(|pod| get_pod_state(pod, cluster)) {
        Some(AllocationState::Pending(_) | AllocationState::Running) | None if has_ended => {
            AllocationState::Exited(ExitReason::Normal)
        }
        Some(state) => state,
        None => AllocationState::Pending(format!(
            "Job {job_name} has no pod yet; if this persists, see `kubectl describe job {job_name}`"
        )),
    }
}

fn get_pod_state(pod: &Pod, cluster: &Cluster) -> AllocationState {
    let (pod_name, status) = (pod.name_any(), pod.status.clone().unwrap_or_default());
    let conditions = status.conditions.unwrap_or_default();
    let find_condition = |condition_type: &str, expected_status: &str| {
        conditions
            .iter()
            .find(|condition| condition.type_ == condition_type && condition.status == expected_status)
    };
    let container_state = status
        .container_statuses
        .into_iter()
        .flatten()
        .find(|container| container.name == "worker")
        .and_then(|container| container.state)
        .unwrap_or_default();
    if container_state.running.is_some() {
        return AllocationState::Running;
    }
    if let Some(disruption) = find_condition("DisruptionTarget", "True") {
        let cause = disruption.message.as_deref().or(disruption.reason.as_deref()).unwrap_or_default();
        return AllocationState::Pending(format!(
            "pod {pod_name} was evicted and is being replaced, which does not count as a failure: {cause}"
        ));
    }
    if let Some(termination) = container_state.terminated {
        return AllocationState::Exited(match termination.reason.as_deref() {
            Some("OOMKilled") => ExitReason::OutOfMemory(format!(
                "pod {pod_name} was OOM-killed at its memory limit of {} MiB; raise `cluster.kubernetes.memory`",
                cluster.get_resources().memory_mib
            )),
            _ if termination.exit_code == 0 || pod.metadata.deletion_timestamp.is_some() => {
                ExitReason::Normal
            }
            _ => ExitReason::Failed(
                format!(
                    "pod {pod_name} exited with code {}:\n{}",
                    termination.exit_code,
                    termination.message.unwrap_or_default().trim()
                ),
                pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
            ),
        });
    }
    if status.phase.as_deref() == Some("Failed") {
        return AllocationState::Exited(ExitReason::Killed(format!(
            "pod {pod_name} failed: {}",
            status.message.unwrap_or_default()
        )));
    }
    match (container_state.waiting, find_condition("PodScheduled", "False")) {
        (Some(waiting_state), _) => {
            let age_seconds =
                status.start_time.map_or(0, |start| Timestamp::now().as_second() - start.0.as_second());
            get_waiting_container_state(&pod_name, waiting_state, age_seconds, cluster)
        }
        (None, Some(unscheduled_condition)) => AllocationState::Pending(format!(
            "pod {pod_name} cannot be scheduled on any node: {}",
            unscheduled_condition.message.clone().unwrap_or_default()
        )),
        (None, None) => AllocationState::Pending(format!("pod {pod_name} is starting")),
    }
}

fn get_waiting_container_state(
    pod_name: &str,
    waiting_state: ContainerStateWaiting,
    age_seconds: i64,
    cluster: &Cluster,
) -> AllocationState {
    let (reason, message) =
        (waiting_state.reason.unwrap_or_default(), waiting_state.message.unwrap_or_default());
    let image = cluster.kubernetes.image.as_deref().unwrap_or_default();
    let cause = match reason.as_str() {
        _ if reason.contains("Image") => {
            format!(
                "the image {image} cannot be pulled ({reason}); check `cluster.kubernetes.image` and the pull secrets"
            )
        }
        _ if reason.ends_with("Error") => format!("pod {pod_name} cannot start ({reason}): {message}"),
        _ => return AllocationState::Pending(format!("pod {pod_name} is starting ({reason})")),
    };
    let is_permanent = ["InvalidImageName", "ErrImageNeverPull"].contains(&&*reason)
        || age_seconds > IMAGE_PULL_TIMEOUT_SECONDS;
    if is_permanent {
        AllocationState::Exited(ExitReason::Failed(cause, None))
    } else {
        AllocationState::Pending(cause)
    }
}
