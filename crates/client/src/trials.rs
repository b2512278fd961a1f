//! Resamples raw trials, which are not stored, in a local `mcctl-worker` process.

use std::io::{BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, anyhow};
use itertools::Itertools;
use mcctl_model::LayerInfo;
use mcctl_spec::settings::Compute;
use mcctl_spec::{Task, codec};
use ndarray::Array2;
use serde_bytes::ByteBuf;

use crate::error::Result;
use crate::sweep::Sweep;

/// Streams the responses to each stimulus of a list of measurement tasks, in order.
pub struct TrialSampler {
    worker: Child,
    stdout: BufReader<ChildStdout>,
}

impl TrialSampler {
    /// Starts a worker process that runs `tasks`, whose input blobs must be stored with `sweep`.
    pub fn start(sweep: &Sweep, compute: Compute, tasks: &[Task]) -> Result<Self> {
        let digests = tasks.iter().flat_map(Task::list_input_digests).unique();
        let blobs: Vec<_> = digests.map(|digest| sweep.read_blob(digest).map(ByteBuf::from)).try_collect()?;
        let request = codec::encode(&(tasks, blobs));
        let mut worker = Command::new(mcctl_coordinator::find_worker_binary()?)
            .arg("trials")
            .arg(serde_json::to_string(&compute).context("cannot serialize the compute settings")?)
            .env("MCCTL_LOG", "warn")
            .env("OPENBLAS_NUM_THREADS", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run mcctl-worker")?;
        let (mut stdin, stdout) = worker
            .stdin
            .take()
            .zip(worker.stdout.take())
            .context("mcctl-worker has no stdin or stdout pipe")?;
        stdin.write_all(&request).context("mcctl-worker failed to start")?;
        Ok(Self { worker, stdout: BufReader::new(stdout) })
    }

    /// Reads the responses to the next stimulus: one `[trial, neuron]` array for each of `layers`, which must be
    /// the recorded layers of the current task's network.
    pub fn read_stimulus(&mut self, trial_count: usize, layers: &[LayerInfo]) -> Result<Vec<Array2<f32>>> {
        let read_layer = |layer: &LayerInfo| {
            let mut values = vec![0.0; trial_count * layer.neuron_count()];
            self.stdout
                .read_exact(bytemuck::cast_slice_mut(&mut values))
                .context("mcctl-worker exited before it sent every trial")?;
            anyhow::Ok(Array2::from_shape_vec((trial_count, layer.neuron_count()), values)?)
        };
        Ok(layers.iter().map(read_layer).try_collect()?)
    }

    /// Waits for the worker process, and fails unless it exited successfully.
    pub fn finish(mut self) -> Result<()> {
        match self.worker.wait()? {
            exit_status if exit_status.success() => Ok(()),
            exit_status => Err(anyhow!("mcctl-worker failed with {exit_status}").into()),
        }
    }
}
