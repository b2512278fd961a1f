//! The event loop: the single thread with exclusive access to the scheduler and the journal.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tonic::Status;

use crate::event::{Event, Reply, StopReason, create_stopping_error};
use crate::state::{Coordinator, TICK_INTERVAL};

/// Bounds how long the first event of a batch waits for its commit.
const MAX_EVENTS_PER_ITERATION: usize = 4096;
/// If no iteration has completed for this long, the thread may be blocked on disk I/O.
const MAX_ITERATION_DURATION: Duration = Duration::from_secs(1);

/// A handle for sending events to the driver thread.
#[derive(Clone)]
pub struct Driver {
    event_sender: mpsc::Sender<Event>,
    /// When the last iteration completed, or `None` if the coordinator might exit soon.
    last_healthy_time: watch::Receiver<Option<Instant>>,
}

impl Driver {
    /// Starts the driver thread. The join handle resolves when the coordinator stops.
    pub fn start(mut coordinator: Coordinator) -> (Self, JoinHandle<Result<StopReason>>) {
        let (event_sender, event_receiver) = mpsc::channel();
        let (health_sender, last_healthy_time) = watch::channel(None);
        let run_event_loop = move || loop {
            match event_receiver.recv_timeout(TICK_INTERVAL) {
                Ok(event) => coordinator.handle_event(event),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(StopReason::Handover),
            }
            // Group commit: the events that arrived during the last fsync share the next one.
            for event in event_receiver.try_iter().take(MAX_EVENTS_PER_ITERATION) {
                coordinator.handle_event(event);
            }
            if let Some(stop_reason) = coordinator.run_iteration()? {
                return Ok(stop_reason);
            }
            health_sender.send_replace(coordinator.expects_to_keep_running().then(Instant::now));
        };
        (Self { event_sender, last_healthy_time }, tokio::task::spawn_blocking(run_event_loop))
    }

    /// Returns, without blocking, whether the driver is responsive and not about to exit.
    pub fn is_healthy(&self) -> bool {
        let is_running = self.last_healthy_time.has_changed().is_ok();
        is_running
            && self.last_healthy_time.borrow().is_some_and(|time| time.elapsed() < MAX_ITERATION_DURATION)
    }

    /// Sends `event` without waiting. It is dropped if the driver has stopped.
    pub fn send_event(&self, event: Event) {
        _ = self.event_sender.send(event);
    }

    /// Sends the event that `create_event` builds around a reply channel, and waits for the response.
    /// Fails if the driver stops first.
    pub async fn send_request<T>(&self, create_event: impl FnOnce(Reply<T>) -> Event) -> Result<T, Status> {
        let (reply, response) = oneshot::channel();
        self.send_event(create_event(reply));
        response.await.map_err(|_| create_stopping_error())
    }
}
