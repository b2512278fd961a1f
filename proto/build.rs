//! Generates the gRPC client, server and message types from `mcctl.proto`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=mcctl.proto");
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(["mcctl.proto"], ["."])?)?;
    Ok(())
}
