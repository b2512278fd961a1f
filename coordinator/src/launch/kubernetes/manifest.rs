//! Builds the Job and Secret manifests. They are structured values, so user input needs no escaping.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::batch::v1::Job;
use mcctl_proto::Ticket;
use mcctl_spec::settings::Cluster;
use serde_json::{Map, Value, json};

use crate::launch::launcher::ExcludedNodes;
use crate::listener::LOOPBACK;

/// The key of the label that identifies a Job's pool. Jobs outlive an upgrade, so it must not change.
pub const POOL_LABEL: &str = "mcctl/fleet";
const GPU_RESOURCE: &str = "nvidia.com/gpu";
const TICKET_DIRECTORY: &str = "/etc/mcctl";
const TICKET_FILE: &str = "coordinator.json";
const NOBODY_UID: u32 = 65534;

/// The names and ids that vary between worker Jobs.
pub struct JobIdentifiers<'a> {
    pub job_name: &'a str,
    pub pool_label: &'a str,
    pub secret_name: &'a str,
    pub sweep_id: &'a str,
}

/// Builds a worker's Job. Fails if `[cluster.kubernetes]` contains an invalid or unknown field.
pub fn build_job(
    cluster: &Cluster,
    identifiers: &JobIdentifiers,
    excluded_nodes: &ExcludedNodes,
) -> Result<Job> {
    let (config, resources) = (&cluster.kubernetes, cluster.get_resources());
    let (core_count, ticket_path) =
        (resources.cpu_count.to_string(), format!("{TICKET_DIRECTORY}/{TICKET_FILE}"));
    let mut limits = json!({ "memory": format!("{}Mi", resources.memory_mib) });
    if cluster.get_gpu_count() > 0 {
        limits[GPU_RESOURCE] = cluster.get_gpu_count().to_string().into();
    }
    let mut container = json!({
        "name": "worker",
        "image": config.image,
        "command": ["mcctl-worker", "serve", identifiers.sweep_id, "--ticket", ticket_path, "--allocation", identifiers.job_name, "--cores", core_count, "--host", "$(NODE)"],
        "env": [
            { "name": "NODE", "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } },
            { "name": "OPENBLAS_NUM_THREADS", "value": "1" },
        ],
        "resources": { "requests": { "cpu": core_count }, "limits": limits },
        "volumeMounts": [{ "name": "ticket", "mountPath": TICKET_DIRECTORY, "readOnly": true }],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
    });
    merge_json(&mut container, &config.container_overrides);
    let mut pod_spec = json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "nodeSelector": config.node_selector,
        "tolerations": config.tolerations,
        "securityContext": { "runAsNonRoot": true, "runAsUser": NOBODY_UID, "fsGroup": NOBODY_UID, "seccompProfile": { "type": "RuntimeDefault" } },
        "containers": [container],
        "volumes": [{ "name": "ticket", "secret": { "secretName": identifiers.secret_name, "defaultMode": 0o440 } }],
    });
    merge_json(&mut pod_spec, &config.pod_overrides);
    if !(excluded_nodes.quarantined.is_empty() && excluded_nodes.suspected.is_empty())
        && pod_spec.get("affinity").is_none()
    {
        pod_spec["affinity"] = build_node_affinity(excluded_nodes);
    }
    let labels = json!({ POOL_LABEL: identifiers.pool_label, "app.kubernetes.io/name": "mcctl-worker" });
    let manifest = json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": { "name": identifiers.job_name, "labels": labels },
        "spec": {
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": 3600,
            "podFailurePolicy": { "rules": [{ "action": "Ignore", "onPodConditions": [{ "type": "DisruptionTarget", "status": "True" }] }] },
            "template": { "metadata": { "labels": labels }, "spec": pod_spec },
        },
    });
    let job = serde_json::from_value(manifest.clone())
        .context("[cluster.kubernetes] does not produce a valid Job manifest")?;
    if let Some(field) = find_dropped_field(&manifest, &serde_json::to_value(&job)?) {
        bail!(
            "[cluster.kubernetes] has the unknown field `{field}`; check its spelling and nesting against the Kubernetes API"
        );
    }
    Ok(job)
}

/// Excluding a suspected node is only a preference, because a pod with no eligible node stays pending
/// indefinitely.
fn build_node_affinity(excluded_nodes: &ExcludedNodes) -> Value {
    let build_exclusion_term =
        |node: &String| json!({ "key": "metadata.name", "operator": "NotIn", "values": [node] });
    let preferred_terms = excluded_nodes
        .suspected
        .iter()
        .map(|node| json!({ "weight": 100, "preference": { "matchFields": [build_exclusion_term(node)] } }));
    let mut affinity =
        json!({ "preferredDuringSchedulingIgnoredDuringExecution": Vec::from_iter(preferred_terms) });
    if !excluded_nodes.quarantined.is_empty() {
        let terms = json!([{ "matchFields": Vec::from_iter(excluded_nodes.quarantined.iter().map(build_exclusion_term)) }]);
        affinity["requiredDuringSchedulingIgnoredDuringExecution"] = json!({ "nodeSelectorTerms": terms });
    }
    json!({ "nodeAffinity": affinity })
}

/// Builds the ticket's Secret. It includes a loopback ticket for clients that use `kubectl port-forward`.
pub fn build_secret(secret_name: &str, ticket: &Ticket) -> Result<Value> {
    let is_routable = |host: &&String| **host != LOOPBACK.to_string();
    let host_lists = [ticket.hosts.iter().filter(is_routable).cloned().collect(), vec![LOOPBACK.to_string()]];
    let [in_cluster_ticket, forwarded_ticket] =
        host_lists.map(|hosts| serde_json::to_string(&Ticket { hosts, ..ticket.clone() }));
    let secret_data = json!({ TICKET_FILE: in_cluster_ticket?, "port-forward.json": forwarded_ticket? });
    Ok(
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": secret_name }, "stringData": secret_data }),
    )
}

/// Merges `overrides` into `base`: objects recursively, arrays (except `command`) by appending, and other
/// values by replacement.
fn merge_json(base: &mut Value, overrides: &Map<String, Value>) {
    for (key, value) in overrides {
        match (&mut base[key], value) {
            (object @ Value::Object(_), Value::Object(additions)) => merge_json(object, additions),
            (Value::Array(list), Value::Array(additions)) if key != "command" => {
                list.extend(additions.iter().cloned())
            }
            (field, _) => *field = value.clone(),
        }
    }
}

/// Returns a key of `expected` that is absent from `actual`. Deserializing into the typed object silently
/// drops unknown fields.
fn find_dropped_field(expected: &Value, actual: &Value) -> Option<String> {
    match expected {
        Value::Object(fields) => fields.iter().find_map(|(key, value)| {
            actual.get(key).map_or(Some(key.clone()), |actual| find_dropped_field(value, actual))
        }),
        Value::Array(items) => {
            items.iter().enumerate().find_map(|(index, item)| find_dropped_field(item, &actual[index]))
        }
        _ => None,
    }
}
