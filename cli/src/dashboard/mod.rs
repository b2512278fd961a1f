//! The event loop of `status --watch`, a live view of one sweep.

mod state;
mod view;

use std::io;
use std::time::{Duration, Instant};

use mcctl_client::Client;
use mcctl_spec::Status;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use crate::error::Result;
use state::DashboardState;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Shows the dashboard until the sweep ends or the user quits, and returns the last status.
pub async fn show_dashboard(client: &Client, status: Status) -> Result<Status> {
    let mut state = DashboardState::new(client.watch_sweep(status).await?);
    let result = run_event_loop(&mut state, ratatui::try_init()?).await;
    ratatui::restore();
    result?;
    Ok(state.watcher.status)
}

async fn run_event_loop(state: &mut DashboardState<'_>, mut terminal: DefaultTerminal) -> io::Result<()> {
    let mut next_refresh_time = Instant::now();
    while !state.watcher.status.state.has_ended() {
        if Instant::now() >= next_refresh_time {
            state.refresh().await;
            next_refresh_time = Instant::now() + REFRESH_INTERVAL;
        }
        terminal.draw(|frame| view::draw_dashboard(frame, state))?;
        if event::poll(next_refresh_time.saturating_duration_since(Instant::now()))?
            && let Event::Key(key) = event::read()?
        {
            match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Up | KeyCode::Char('k') => {
                    state.selected_point_index = state.selected_point_index.saturating_sub(1)
                }
                KeyCode::Down | KeyCode::Char('j') => {
                    state.selected_point_index =
                        (state.selected_point_index + 1).min(state.watcher.plan.points.len() - 1)
                }
                _ => {}
            }
        }
    }
    Ok(())
}
