//! The messages, client and server generated from `mcctl.proto`.

tonic::include_proto!("mcctl");
