//! Runs many workers with no-op tasks in one process, to benchmark the scheduler in isolation.
//!
//! usage: noop_workers TICKET SWEEP COUNT

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use mcctl_backend_api::Progress;
use mcctl_engine::{TaskInputs, TaskOutcome};
use mcctl_spec::{Hardware, Task, TaskOutput};
use mcctl_worker::{Connector, TaskRunner, Worker};
use tokio::task::JoinSet;

struct NoopRunner;

impl TaskRunner for NoopRunner {
    fn get_hardware(&self) -> Hardware {
        Hardware::default()
    }

    fn run_task(&self, _: &Task, _: &TaskInputs, _: &Progress) -> Result<TaskOutcome> {
        Ok(TaskOutcome {
            output: TaskOutput::Measured { array_blob: None },
            summary: Vec::new(),
            blobs: Vec::new(),
        })
    }
}

fn main() -> Result<()> {
    let [_, ticket_path, sweep, worker_count] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: noop_workers TICKET SWEEP COUNT");
    };
    let connector = Connector { ticket_path: ticket_path.into(), timeout: Duration::from_secs(30) };
    let runtime = tokio::runtime::Builder::new_multi_thread().max_blocking_threads(2).enable_all().build()?;
    runtime.block_on(async {
        let mut workers = JoinSet::new();
        for index in 0..worker_count.parse::<usize>()? {
            let connection = connector.connect().await?;
            let (pool_id, worker_name) =
                (connection.client.join_pool(sweep).await?.compute_pool_id(), format!("noop-{index}"));
            let worker = Worker {
                connector: connector.clone(),
                pool_id,
                allocation_name: worker_name.clone(),
                host: worker_name,
                slot_count: 1,
                runner: Arc::new(NoopRunner),
            };
            workers.spawn(async move { worker.serve(connection, std::future::pending()).await });
        }
        workers.join_all().await.into_iter().collect()
    })
}
