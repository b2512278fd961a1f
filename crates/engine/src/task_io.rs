//! The inputs and the outcome of a task.

use std::collections::HashMap;

use anyhow::{Context, Result};
use bytes::Bytes;
use mcctl_spec::{Digest, TaskOutput};

/// The blobs that a task reads, keyed by digest.
#[derive(Clone, Debug, Default)]
pub struct TaskInputs(pub HashMap<Digest, Bytes>);

/// A completed task's result, ready to be stored.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskOutcome {
    pub output: TaskOutput,
    /// The encoded statistics.
    pub summary: Vec<u8>,
    /// The blobs that `output` refers to.
    pub blobs: Vec<Bytes>,
}

impl TaskInputs {
    pub(crate) fn get_blob(&self, digest: Digest) -> Result<&Bytes> {
        self.0.get(&digest).with_context(|| format!("the input {digest:?} was not fetched"))
    }
}

impl TaskOutcome {
    pub(crate) fn from_measurement(summary: Vec<u8>, array_blob: Option<Vec<u8>>) -> Self {
        let output = TaskOutput::Measured { array_blob: array_blob.as_deref().map(Digest::hash_bytes) };
        Self { output, summary, blobs: array_blob.into_iter().map(Bytes::from).collect() }
    }
}
