//! The gRPC listener. It binds to loopback until a sweep has remote workers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use itertools::Itertools;
use mcctl_proto::Ticket;
use mcctl_proto::wire::coordinator_server::CoordinatorServer;
use mcctl_store::{Owner, write_atomically};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use crate::credentials::Credentials;
use crate::rpc::{self, CoordinatorService};

/// The bind address for `BindScope::Loopback`.
pub const LOOPBACK: Ipv4Addr = Ipv4Addr::LOCALHOST;
const ADVERTISE_VARIABLE: &str = "MCCTL_ADVERTISE";

/// The interfaces on which the gRPC and NATS servers listen.
#[derive(Clone, Copy, PartialEq)]
pub enum BindScope {
    Loopback,
    Network,
}

impl BindScope {
    /// Returns `Network` if `MCCTL_ADVERTISE` lists any host, and `Loopback` otherwise.
    pub fn from_environment() -> Self {
        if read_advertised_hosts().is_empty() { Self::Loopback } else { Self::Network }
    }

    /// Uses an ephemeral port unless `port_variable` is set, because a fixed default would conflict between
    /// users of one machine.
    pub fn get_bind_address(self, port_variable: &str) -> Result<SocketAddr> {
        if self == Self::Loopback {
            return Ok((LOOPBACK, 0).into());
        }
        let port = std::env::var(port_variable).map_or(Ok(0), |port| port.parse());
        let port = port.ok().with_context(|| {
            format!("{port_variable} is not a valid port; set it to a number from 0 to 65535, or unset it")
        })?;
        Ok((Ipv4Addr::UNSPECIFIED, port).into())
    }

    /// Returns the hosts for the ticket. Login and compute nodes often share only one of several networks, so
    /// all are listed.
    fn list_hosts(self) -> Result<Vec<String>> {
        let advertised_hosts = read_advertised_hosts();
        if self == Self::Loopback {
            Ok(vec![LOOPBACK.to_string()])
        } else if advertised_hosts.is_empty() {
            let addresses =
                if_addrs::get_if_addrs()?.into_iter().map(|interface| interface.ip()).filter(IpAddr::is_ipv4);
            let addresses = addresses.sorted_by_key(IpAddr::is_loopback).map(|address| address.to_string());
            Ok([Owner::from_current_process().host].into_iter().chain(addresses).unique().collect())
        } else {
            Ok(advertised_hosts.into_iter().chain([LOOPBACK.to_string()]).unique().collect())
        }
    }
}

fn read_advertised_hosts() -> Vec<String> {
    let host_list = std::env::var(ADVERTISE_VARIABLE).unwrap_or_default();
    host_list.split([',', ' ']).filter(|host| !host.is_empty()).map(String::from).collect()
}

/// Starts a gRPC server and writes its ticket to the home.
pub fn start_grpc_server(
    scope: BindScope,
    credentials: &Credentials,
    service: CoordinatorService,
) -> Result<Ticket> {
    let address = scope.get_bind_address("MCCTL_GRPC_PORT")?;
    let incoming = TcpIncoming::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    let (ticket, ticket_path) = (
        credentials.create_ticket(scope.list_hosts()?, incoming.local_addr()?.port()),
        service.store.get_ticket_path(),
    );
    let identity = Identity::from_pem(&credentials.certificate, &credentials.private_key);
    let server = Server::builder()
        .tls_config(ServerTlsConfig::new().identity(identity))?
        // The health service reveals only that the server is running, so it is unauthenticated.
        .add_service(tonic_health::server::health_reporter().1)
        .add_service(CoordinatorServer::with_interceptor(
            service,
            rpc::create_auth_interceptor(&credentials.secret),
        ));
    tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));
    write_atomically(&ticket_path, &serde_json::to_vec_pretty(&ticket)?)
        .context("cannot write the ticket")?;
    tracing::info!(hosts = ?ticket.hosts, port = ticket.port, "listening");
    Ok(ticket)
}
