//! Cluster conditions simulated on one machine: remote workers and clients, network partitions, and upgrades.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mcctl_proto::wire::coordinator_client::CoordinatorClient;
use mcctl_proto::{SECRET_HEADER, SERVER_NAME, Ticket, wire};
use mcctl_system_tests::{TINY_SWEEP, TestContext, get_binary_path, send_signal, wait_until};
use rustix::process::Signal;
use tonic::transport::{Certificate, Channel, ClientTlsConfig};

const WORKLOAD_TOML: &str = "train.epochs = 60";

/// Kills the child process when dropped.
struct ChildGuard(Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Starts a worker that has only `ticket`, with no access to the home.
fn spawn_worker(node_context: &TestContext, ticket: &Ticket, options: &[&str]) -> ChildGuard {
    node_context.write_file("ticket.json", serde_json::to_vec(ticket).unwrap());
    let mut worker_command = node_context.create_command("mcctl-worker");
    worker_command.args(["serve", "sweep", "--ticket", "ticket.json"]).args(options);
    ChildGuard(
        worker_command.stderr(fs::File::create(node_context.resolve_path("log")).unwrap()).spawn().unwrap(),
    )
}

/// Starts a TCP proxy to `upstream_port` on loopback. Returns its port, and a flag that blocks all traffic
/// while set.
fn start_proxy(upstream_port: u16) -> (u16, Arc<AtomicBool>) {
    let (listener, is_partitioned) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicBool::new(false)));
    let (proxy_port, partition_flag) = (listener.local_addr().unwrap().port(), is_partitioned.clone());
    let forward_stream = move |mut source: TcpStream, mut destination: TcpStream| {
        let is_partitioned = partition_flag.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 1 << 16];
            while let Ok(byte_count @ 1..) = source.read(&mut buffer) {
                wait_until("the partition to end", || {
                    (!is_partitioned.load(Ordering::Relaxed)).then_some(())
                });
                _ = destination.write_all(&buffer[..byte_count]);
            }
            _ = destination.shutdown(std::net::Shutdown::Both);
        });
    };
    std::thread::spawn(move || {
        for client in listener.incoming().map(Result::unwrap) {
            let Ok(server) = TcpStream::connect(("127.0.0.1", upstream_port)) else { return };
            [&client, &server].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
            forward_stream(client.try_clone().unwrap(), server.try_clone().unwrap());
            forward_stream(server, client);
        }
    });
    (proxy_port, is_partitioned)
}

#[test]
fn coordinator_binds_loopback_until_a_sweep_has_remote_workers() {
    let (context, other_context) = (TestContext::default(), TestContext::default());
    [&context, &other_context]
        .iter()
        .for_each(|context| _ = context.submit_sweep(&format!("{TINY_SWEEP}train.epochs = 0")));
    assert_ne!(context.read_ticket().port, other_context.read_ticket().port);
    assert!(
        context.read_ticket().hosts == ["127.0.0.1"]
            && TcpStream::connect(("127.0.0.2", context.read_ticket().port)).is_err()
    );
    context.submit_sweep(&format!("{TINY_SWEEP}cluster.workers = 0"));
    context.wait_for_reason("sweep", "start workers manually");
    assert!(
        context.read_ticket().hosts.len() > 1
            && TcpStream::connect(("127.0.0.2", context.read_ticket().port)).is_ok()
    );
}

#[test]
fn manually_started_worker_tries_every_address_and_respects_cpu_limit() {
    let (context, node_context) = (
        TestContext::default().with_env("MCCTL_ADVERTISE", "127.0.0.2"),
        TestContext::default().with_env("SLURM_CPUS_PER_TASK", 1),
    );
    context.submit_sweep(&format!("{TINY_SWEEP}train.epochs = 2\ncluster.workers = 0"));
    let mut ticket = context.read_ticket();
    assert_eq!(ticket.hosts[0], "127.0.0.2");
    // The first host is not a valid address.
    ticket.hosts = vec!["not a host".into(), "127.0.0.2".into()];
    let _worker = spawn_worker(&node_context, &ticket, &[]);
    context.wait_for_tables("sweep");
    assert!(
        node_context.read_file("log").contains("slots=1 threads=1")
            && !node_context.resolve_path("home").exists()
    );
}

#[test]
fn network_partition_loses_no_result_and_disconnected_worker_times_out() {
    let (context, node_context) = (TestContext::default(), TestContext::default());
    context.submit_sweep(&format!("{TINY_SWEEP}{WORKLOAD_TOML}\ncluster.workers = 0"));
    context.wait_for_reason("sweep", "start workers manually");
    let (port, is_partitioned) = start_proxy(context.read_ticket().port);
    let proxy_ticket = Ticket { hosts: vec!["127.0.0.1".into()], port, ..context.read_ticket() };
    let worker = spawn_worker(&node_context, &proxy_ticket, &[]);
    context.wait_for_tasks("sweep", 2);
    is_partitioned.store(true, Ordering::Relaxed);
    wait_until("the lease to expire", || context.run_json("workers").as_array()?.is_empty().then_some(()));
    is_partitioned.store(false, Ordering::Relaxed);
    assert_eq!(
        context.wait_for_tables("sweep"),
        TestContext::default().run_sweep(&format!("{TINY_SWEEP}{WORKLOAD_TOML}"))
    );
    assert_eq!(
        node_context.read_file("log").matches("computed in").count(),
        120,
        "no task may be computed twice"
    );

    drop(worker);
    let mut worker = spawn_worker(
        &node_context,
        &context.read_ticket(),
        &["--connect-timeout", "1", "--allocation", "last"],
    );
    wait_until("the worker to join", || context.run_ok("workers").contains("last").then_some(()));
    send_signal(context.list_processes("mcctl")[0], Signal::KILL);
    assert!(
        !worker.0.wait().unwrap().success() && node_context.read_file("log").contains("stopped retrying")
    );
}

#[test]
fn second_coordinator_is_rejected_while_the_first_is_running() {
    let context = TestContext::default();
    context.submit_sweep(&format!("{TINY_SWEEP}cluster.workers = 0"));
    context.wait_for_reason("sweep", "start workers manually");
    assert!(context.run_failing(1, "coordinator --resident").contains("another coordinator serves"));
    // Simulate another login node's view: the heartbeat advances, but the coordinator is unreachable.
    let (owner_path, ticket_path) = ("home/generations/1/owner", "home/coordinator.json");
    let original_files =
        [owner_path, ticket_path].map(|relative_path| (relative_path, context.read_file(relative_path)));
    context.write_file(owner_path, r#"{"host": "login2", "pid": 1, "released": false}"#);
    context.write_file(ticket_path, "");
    assert!(context.run_failing(1, "submit sweep.toml").contains("run mcctl on login2"));
    assert!(!context.resolve_path("home/generations/2").exists());
    original_files.iter().for_each(|(relative_path, contents)| context.write_file(relative_path, contents));
}

#[test]
fn replacing_the_binaries_does_not_affect_a_running_sweep() {
    let context = TestContext::default();
    context.write_file("sweep.toml", format!("{TINY_SWEEP}{WORKLOAD_TOML}"));
    context.write_file("installed/README", "");
    let binary_names = ["mcctl", "mcctl-worker", "nats-server"];
    assert!(
        Command::new("cp")
            .arg("--no-dereference")
            .args(binary_names.map(get_binary_path))
            .arg(context.resolve_path("installed"))
            .status()
            .unwrap()
            .success()
    );
    let mut submit_command = Command::new(context.resolve_path("installed/mcctl"));
    submit_command
        .args(["submit", "sweep.toml"])
        .current_dir(context.resolve_path(""))
        .env("MCCTL_HOME", context.resolve_path("home"));
    assert!(submit_command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success());
    binary_names[..2]
        .iter()
        .for_each(|name| context.write_file(&format!("installed/{name}"), "partially written binary"));
    send_signal(context.wait_for_busy_worker(), Signal::KILL);
    context.wait_for_tables("sweep");
    assert!(context.run_ok("logs -n 1000").matches("worker joined").count() > 1);
}

#[tokio::test]
async fn worker_with_other_version_is_rejected_and_health_check_needs_no_secret() {
    let context = TestContext::default();
    context.submit_sweep(&format!("{TINY_SWEEP}train.epochs = 0"));
    let ticket = context.read_ticket();
    let tls_config = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(&ticket.certificate))
        .domain_name(SERVER_NAME);
    let channel = Channel::from_shared(format!("https://127.0.0.1:{}", ticket.port))
        .unwrap()
        .tls_config(tls_config)
        .unwrap()
        .connect_lazy();
    let mut request =
        tonic::Request::new(wire::PullRequest { version: "0.0.1".into(), ..Default::default() });
    request.metadata_mut().insert(SECRET_HEADER, ticket.secret.parse().unwrap());
    let error = CoordinatorClient::new(channel.clone()).pull(request).await.unwrap_err();
    assert!(error.message().contains("worker version 0.0.1 does not match"), "{error}");

    use tonic_health::pb::{
        HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
    };
    assert_eq!(
        HealthClient::new(channel).check(HealthCheckRequest::default()).await.unwrap().get_ref().status(),
        ServingStatus::Serving
    );
}

#[test]
fn remote_client_submits_and_fetches_with_only_a_ticket() {
    let (cluster_context, remote_context) =
        (TestContext::default(), TestContext::default().with_env("MCCTL_TICKET", "ticket.json"));
    cluster_context.submit_sweep(&format!("{TINY_SWEEP}name = 'other'\ntrain.epochs = 0"));
    remote_context.write_file("ticket.json", cluster_context.read_file("home/coordinator.json"));
    let tables = remote_context
        .run_sweep(&format!("{TINY_SWEEP}train.epochs = 2\nvariability = {{ stimuli = 3, trials = 40 }}"));
    assert_eq!(tables, cluster_context.wait_for_tables("sweep"));
    assert_eq!(remote_context.run_json("plan sweep.toml")["tasks_done"], 6);
    assert_eq!(remote_context.run_ok("logs sweep"), cluster_context.run_ok("logs sweep"));
    [&remote_context, &cluster_context]
        .iter()
        .for_each(|context| _ = context.run_ok("export sweep --out out"));
    assert_eq!(
        fs::read(remote_context.resolve_path("out/weights.safetensors")).unwrap(),
        fs::read(cluster_context.resolve_path("out/weights.safetensors")).unwrap()
    );
    cluster_context.run_ok("shutdown");
    assert!(remote_context.run_failing(1, "status").contains("is the port still forwarded?"));
}
