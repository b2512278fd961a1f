//! Tests against a running kubelet and the shipped manifests, from a remote client that uses `kubectl
//! port-forward`. `make test-kubernetes` starts the cluster.

use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use mcctl_system_tests::{TINY_SWEEP, TestContext, run_shell, wait_until};

const WORKER_SELECTOR: &str = "--selector app.kubernetes.io/name=mcctl-worker";

/// The deployed coordinator's ticket. The mutex serializes the tests, because one of them restarts the
/// coordinator.
static DEPLOYMENT_TICKET: LazyLock<Mutex<String>> = LazyLock::new(|| {
    run_shell(
        r#"set -e
        kubectl label namespace default pod-security.kubernetes.io/warn=restricted
        kubectl apply --warnings-as-errors --filename "$MCCTL_TEST_MANIFEST"
        # This cluster has no Services and no volume provisioner.
        kubectl set env statefulset/mcctl KUBERNETES_SERVICE_HOST="$MCCTL_TEST_NODE_IP" KUBERNETES_SERVICE_PORT=6443
        kubectl delete pod mcctl-0 --ignore-not-found
        echo "{apiVersion: v1, kind: PersistentVolume, metadata: {name: home}, spec: {capacity: {storage: 20Gi},
          accessModes: [ReadWriteOnce], hostPath: {path: $MCCTL_TEST_VOLUME}}}" | sed '1i---' | kubectl apply --filename -"#,
    );
    std::thread::spawn(|| {
        loop {
            _ = Command::new("kubectl")
                .args(["port-forward", "mcctl-0", "7878"])
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .status();
            std::thread::sleep(std::time::Duration::from_millis(500));
        }
    });
    let ticket_command =
        r"kubectl get secret mcctl-ticket --output jsonpath='{.data.port-forward\.json}' | base64 --decode";
    Mutex::new(wait_until("the ticket", || {
        Some(run_shell(ticket_command)).filter(|ticket| !ticket.is_empty())
    }))
});

fn create_remote_context() -> (TestContext, MutexGuard<'static, String>) {
    let (context, ticket) =
        (TestContext::default(), DEPLOYMENT_TICKET.lock().unwrap_or_else(PoisonError::into_inner));
    context.write_file("ticket.json", &*ticket);
    let context = context.with_env("MCCTL_TICKET", "ticket.json");
    wait_for_coordinator(&context);
    (context, ticket)
}

fn wait_for_coordinator(context: &TestContext) {
    wait_until("the coordinator", || (context.run("status").exit_code == 0).then_some(()));
}

fn format_kubernetes_sweep_toml(workload_toml: &str, kubernetes_toml: &str) -> String {
    let (base_sweep_toml, packages_directory) =
        (TINY_SWEEP.replace("'local'", "'kubernetes'"), std::env::var("MCCTL_TEST_PACKAGES").unwrap());
    // These variables select OpenBLAS's kernels, which affect rounding, so the pods must match the local run.
    let blas_variables =
        std::env::vars().filter(|(name, _)| ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"].contains(&&**name));
    let blas_variables_toml = String::from_iter(
        blas_variables.map(|(name, value)| format!("{{ name = '{name}', value = '{value}' }},")),
    );
    let image_setting = if kubernetes_toml.contains("image =") { "" } else { "image = 'mcctl-worker:0.1.0'" };
    format!(
        "{base_sweep_toml}{workload_toml}\ncluster.workers = 2\ncluster.device = 'cpu'
        [cluster.kubernetes]\ncpus = 1\n{image_setting}\n{kubernetes_toml}
        pod.volumes = [{{ name = 'wheel', hostPath.path = '{packages_directory}' }}]
        container.volumeMounts = [{{ name = 'wheel', mountPath = '/wheel', readOnly = true }}]
        container.env = [{{ name = 'LD_LIBRARY_PATH', value = '/wheel/torch/lib:/usr/lib/x86_64-linux-gnu/openblas-pthread' }}, {blas_variables_toml}]
        container.resources.requests.cpu = '100m'"
    )
}

fn list_running_pods() -> Vec<String> {
    let pod_list_output = run_shell(&format!(
        "kubectl get pods {WORKER_SELECTOR} --field-selector status.phase=Running --output name"
    ));
    pod_list_output.lines().map(|name| name.trim_start_matches("pod/").into()).collect()
}

/// Runs the formatted command on every worker pod, and waits until replacement pods make progress.
fn replace_pods(context: &TestContext, format_command: impl Fn(&str) -> String) {
    let old_pods = list_running_pods();
    assert!(!old_pods.is_empty());
    old_pods.iter().for_each(|pod| _ = run_shell(&format_command(pod)));
    wait_until("the old pods to terminate", || {
        list_running_pods().iter().all(|pod| !old_pods.contains(pod)).then_some(())
    });
    context.wait_for_progress("sweep");
}

fn wait_for_job_deletion() {
    wait_until("every Job to be deleted", || {
        run_shell(&format!("kubectl get jobs,pods {WORKER_SELECTOR} --output name")).is_empty().then_some(())
    });
}

#[test]
fn sweep_survives_pod_deletion_eviction_and_coordinator_restart() {
    let ((context, _guard), workload_toml) = (
        create_remote_context(),
        "train.epochs = 500\nvariability = { epochs = [0, 500], stimuli = 3, trials = 40 }",
    );
    context.submit_sweep(&format_kubernetes_sweep_toml(
        workload_toml,
        "container.resources.limits.cpu = '400m'",
    ));
    context.wait_for_progress("sweep");
    replace_pods(&context, |pod| format!("kubectl delete pod {pod} --wait=false"));
    replace_pods(&context, |pod| {
        let eviction_json =
            format!(r#"{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{pod}"}}}}"#);
        format!(
            "echo '{eviction_json}' | kubectl create --raw /api/v1/namespaces/default/pods/{pod}/eviction --filename -"
        )
    });
    run_shell("kubectl delete pod mcctl-0");
    wait_for_coordinator(&context);
    context.wait_for_progress("sweep");
    assert!(
        run_shell("kubectl get jobs --output name").lines().count() <= 2,
        "the new coordinator must reuse the existing Jobs"
    );

    assert_eq!(
        context.wait_for_tables("sweep"),
        TestContext::default().run_sweep(&format!("{TINY_SWEEP}{workload_toml}"))
    );
    let secret = mcctl_proto::Ticket::read(&context.resolve_path("ticket.json")).unwrap().secret;
    assert!(
        !(run_shell("kubectl get jobs,pods --output yaml; kubectl logs mcctl-0") + &context.run_ok("logs"))
            .contains(&secret)
    );
    wait_for_job_deletion();
}

#[test]
fn missing_image_is_reported() {
    let (context, _guard) = create_remote_context();
    context.submit_sweep(&format_kubernetes_sweep_toml(
        "seed = 1",
        "image = 'localhost/missing:1'\ncontainer.imagePullPolicy = 'Never'",
    ));
    assert!(context.run_failing(1, "wait sweep").contains("the image localhost/missing:1 cannot be pulled"));
    context.submit_sweep(&format_kubernetes_sweep_toml("seed = 1", "image = 'localhost/missing:2'"));
    context.wait_for_reason("sweep", "the image localhost/missing:2 cannot be pulled");
    context.run_ok("cancel sweep");
    wait_for_job_deletion();
}

#[test]
fn oom_kill_is_reported() {
    let (context, _guard) = create_remote_context();
    // A limit in `container` is not checked at submission.
    context.submit_sweep(&format_kubernetes_sweep_toml(
        "seed = 2",
        "memory = '60M'\ncontainer.resources.limits.memory = '60Mi'",
    ));
    assert!(
        context
            .run_failing(1, "wait sweep")
            .contains("OOM-killed at its memory limit of 60 MiB; raise `cluster.kubernetes.memory`")
    );
    wait_for_job_deletion();
}

#[test]
fn unschedulable_pod_reports_its_pending_reason() {
    let (context, _guard) = create_remote_context();
    let kubernetes_toml = "gpus = 1\nnode_selector = { 'example.org/pool' = 'gpu' }\ntolerations = [{ key = 'reserved', operator = 'Exists' }]";
    context.write_file(
        "sweep.toml",
        format_kubernetes_sweep_toml("train.epochs = 1", &kubernetes_toml.replace("operator", "operater")),
    );
    assert!(context.run_failing(2, "submit sweep.toml").contains("`operater`"));
    run_shell("kubectl taint node node1 reserved=yes:NoSchedule");
    context.submit_sweep(&format_kubernetes_sweep_toml("train.epochs = 1\nseed = 3", kubernetes_toml));
    context.wait_for_reason("sweep", "didn't match Pod's node affinity/selector");
    run_shell("kubectl label node node1 example.org/pool=gpu");
    context.wait_for_reason("sweep", "Insufficient nvidia.com/gpu");
    run_shell(
        r#"kubectl patch node node1 --subresource status --type merge --patch '{"status": {"capacity": {"nvidia.com/gpu": "1"}}}'"#,
    );
    context.wait_for_tables("sweep");
    run_shell("kubectl taint node node1 reserved-");
    wait_for_job_deletion();
}
