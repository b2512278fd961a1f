//! Submitting, reading and publishing all require the shared secret.

use std::os::unix::fs::PermissionsExt;

use mcctl_proto::wire::coordinator_client::CoordinatorClient;
use mcctl_proto::wire::{Empty, SweepSelector};
use mcctl_proto::{Client, PullRequest, SERVER_NAME, Ticket, nats, wire};
use mcctl_system_tests::{TINY_SWEEP, TestContext};
use tonic::transport::{Certificate, Channel, ClientTlsConfig};

#[tokio::test]
async fn grpc_and_nats_reject_missing_or_wrong_secret() {
    let (context, other_context) = (TestContext::default(), TestContext::default());
    let [ticket, other_ticket] = [&context, &other_context].map(|context| {
        context.submit_sweep(&format!("{TINY_SWEEP}train.epochs = 0"));
        context.read_ticket()
    });
    let client = Client::connect(&ticket).await.unwrap();
    let request = PullRequest {
        worker: wire::WorkerInfo::default(),
        pool_id: Default::default(),
        sequence_number: 1,
        free_slot_count: 0,
        leased_tasks: Vec::new(),
        is_draining: true,
    };
    let nats_port = client.pull(request).await.unwrap().nats_port;
    nats::publish_results(&nats::connect(&ticket, &client.host, nats_port).await.unwrap(), &[])
        .await
        .unwrap();

    for (invalid_ticket, expected_messages) in [
        (Ticket { secret: String::new(), ..ticket.clone() }, ["secret is missing or wrong", "authorization"]),
        (
            Ticket { secret: other_ticket.secret, ..ticket.clone() },
            ["secret is missing or wrong", "authorization"],
        ),
        (Ticket { certificate: other_ticket.certificate, ..ticket.clone() }, ["certificate"; 2]),
    ] {
        let errors = [
            Client::connect(&invalid_ticket).await.err(),
            nats::connect(&invalid_ticket, &client.host, nats_port).await.err(),
        ];
        for (error_message, expected_message) in errors
            .map(|error| format!("{:#}", error.expect("the invalid ticket was accepted")))
            .iter()
            .zip(expected_messages)
        {
            assert!(error_message.contains(expected_message), "{error_message}");
        }
    }
    let create_endpoint =
        |scheme| Channel::from_shared(format!("{scheme}://{}:{}", client.host, ticket.port)).unwrap();
    let tls_config = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(&ticket.certificate))
        .domain_name(SERVER_NAME);
    let mut unauthenticated_client = CoordinatorClient::new(
        create_endpoint("https").tls_config(tls_config).unwrap().connect().await.unwrap(),
    );
    assert_eq!(
        unauthenticated_client.status(SweepSelector::default()).await.unwrap_err().code(),
        tonic::Code::Unauthenticated
    );
    assert!(CoordinatorClient::new(create_endpoint("http").connect_lazy()).hello(Empty {}).await.is_err());
}

#[test]
fn the_secret_is_only_in_private_files() {
    let context = TestContext::default().with_env("MCCTL_LOG", "debug");
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1"));
    let secret = context.read_ticket().secret;
    for binary_name in ["mcctl", "mcctl-worker", "nats-server"] {
        let pid = context.list_processes(binary_name)[0];
        assert!(
            ["cmdline", "environ"].iter().all(|file| !std::fs::read_to_string(format!("/proc/{pid}/{file}"))
                .unwrap()
                .contains(&secret))
        );
    }
    let mut files_with_secret = Vec::new();
    for file in walkdir::WalkDir::new(context.resolve_path(""))
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| entry.file_type().is_file())
    {
        if String::from_utf8_lossy(&std::fs::read(file.path()).unwrap()).contains(&secret) {
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
            files_with_secret.push(file.file_name().to_str().unwrap().to_owned());
        }
    }
    files_with_secret.sort();
    assert_eq!(files_with_secret, ["coordinator.json", "credentials.json", "nats.conf"]);
}
