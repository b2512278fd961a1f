//! Draws the dashboard.

use itertools::Itertools;
use mcctl_client::{ModelProgress, SweepWatcher};
use mcctl_report::{escape_controls, format_table};
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Line;
use ratatui::widgets::{Axis, Block, Chart, Dataset, GraphType, LineGauge, Paragraph, Wrap};

use super::state::DashboardState;
use crate::format::{format_progress, format_worker_table, list_status_messages};

const FOLD_COLORS: [Color; 6] =
    [Color::Cyan, Color::Yellow, Color::Magenta, Color::Green, Color::Blue, Color::Red];
const MAX_FOLD_COUNT: usize = 12;
const MAX_MESSAGE_COUNT: usize = 3;

/// Draws the progress bar, messages, grid, loss curves, statistics and worker table.
pub fn draw_dashboard(frame: &mut Frame, state: &DashboardState) {
    let SweepWatcher { status, plan, workers, .. } = &state.watcher;

    let messages = state.refresh_error.iter().cloned().chain(list_status_messages(status));
    let message_text = messages.take(MAX_MESSAGE_COUNT).join("\n").lines().map(escape_controls).join("\n");
    let worker_table = format_worker_table(workers);
    let clamp_height = |line_count: usize, max_height: u16| Length(line_count.min(max_height.into()) as u16);
    let quarter_height = frame.area().height / 4;
    let heights = [
        Length(1),
        clamp_height(2 * message_text.lines().count(), quarter_height),
        clamp_height(plan.points.len() + 3, quarter_height.max(4)),
        Fill(1),
        clamp_height(worker_table.lines().count() + 2, quarter_height.max(4)),
    ];
    let [gauge_area, message_area, grid_area, detail_area, worker_area] =
        Layout::vertical(heights).areas(frame.area());

    let throughput_text =
        state.compute_tasks_per_minute().map(|rate| format!(", {rate:.1} tasks/min")).unwrap_or_default();
    let label = format!(
        "{} ({}): {}{throughput_text}",
        escape_controls(&status.name),
        status.id,
        format_progress(status)
    );
    let gauge = LineGauge::default().label(label).ratio(status.progress.clamp(0.0, 1.0));
    frame.render_widget(gauge.filled_style(Style::new().cyan()), gauge_area);
    frame.render_widget(Paragraph::new(message_text).yellow().wrap(Wrap { trim: true }), message_area);
    draw_grid(frame, grid_area, state);
    let [loss_area, statistics_area] = Layout::horizontal([Fill(1), Fill(1)]).areas(detail_area);
    let fold_progress = list_fold_progress(&state.watcher, state.selected_point_index);
    draw_losses(frame, loss_area, &fold_progress);
    draw_statistics(frame, statistics_area, &fold_progress);
    frame.render_widget(Paragraph::new(worker_table).block(Block::bordered().title("Workers")), worker_area);
}

fn list_fold_progress<'a>(watcher: &'a SweepWatcher, point_index: usize) -> Vec<ModelProgress<'a>> {
    let models = watcher.plan.points[point_index].models.iter().take(MAX_FOLD_COUNT);
    models.map(|&model| watcher.get_model_progress(model)).collect()
}

fn draw_grid(frame: &mut Frame, area: Rect, state: &DashboardState) {
    let (plan, page_size) = (&state.watcher.plan, usize::from(area.height.saturating_sub(3)).max(1));
    let page_start = state.selected_point_index / page_size * page_size;
    let rows = (page_start..plan.points.len().min(page_start + page_size)).map(|point_index| {
        let fold_columns =
            list_fold_progress(&state.watcher, point_index).into_iter().map(|progress| match progress {
                ModelProgress { is_skipped: true, .. } => "-".into(),
                ModelProgress { has_diverged: true, .. } => "diverged".into(),
                ModelProgress { trained_epoch, last_epoch, .. } if trained_epoch < last_epoch => {
                    format!("{trained_epoch}/{last_epoch}")
                }
                ModelProgress { ready_task_count: 0, .. } => "done".into(),
                _ => "measuring".into(),
            });
        [plan.describe_point(&plan.points[point_index])].into_iter().chain(fold_columns).collect()
    });
    let fold_names = (0..plan.fold_count.min(MAX_FOLD_COUNT)).map(|fold| format!("fold {fold}"));
    let table = format_table(["point".into()].into_iter().chain(fold_names), rows);
    let selected_line_index = state.selected_point_index - page_start + 1;
    let lines = table.lines().enumerate().map(|(line_index, text)| {
        if line_index == selected_line_index { Line::from(text).reversed() } else { text.into() }
    });
    let block = Block::bordered().title("Epochs (↑ ↓ select a point, q quits)");
    frame.render_widget(Paragraph::new(lines.collect_vec()).block(block), area);
}

fn draw_losses(frame: &mut Frame, area: Rect, fold_progress: &[ModelProgress]) {
    let loss_curves = fold_progress.iter().map(ModelProgress::read_loss_curve).collect_vec();
    let max_epoch = fold_progress.iter().map(|progress| progress.trained_epoch).max().unwrap_or(0).max(2);
    let max_loss = loss_curves.iter().flatten().map(|&(_, loss)| loss).fold(0.0, f64::max);
    let datasets = loss_curves.iter().zip(FOLD_COLORS.iter().cycle()).map(|(curve, &color)| {
        Dataset::default().data(curve).graph_type(GraphType::Line).marker(Marker::Braille).fg(color)
    });
    let chart = Chart::new(datasets.collect())
        .block(Block::bordered().title("Training loss by epoch, one line per fold"))
        .x_axis(Axis::default().bounds([1.0, max_epoch.into()]).labels(["1".into(), max_epoch.to_string()]))
        .y_axis(Axis::default().bounds([0.0, max_loss]).labels(["0".into(), format!("{max_loss:.2}")]));
    frame.render_widget(chart, area);
}

fn draw_statistics(frame: &mut Frame, area: Rect, fold_progress: &[ModelProgress]) {
    let format_value = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.3}"));
    let read_accuracy = |progress: &ModelProgress| {
        progress.read_epoch_summary(progress.trained_epoch)?.test_accuracy.compute_accuracy()
    };
    let mut statistics_text = format!(
        "test accuracy by fold: {}\n",
        fold_progress.iter().map(read_accuracy).map(format_value).join("  ")
    );
    let measurements = fold_progress
        .iter()
        .enumerate()
        .rev()
        .filter_map(|(fold, progress)| Some((progress.read_latest_variability()?, fold)));
    if let Some(((epoch, summaries), fold)) = measurements.max_by_key(|((epoch, _), _)| *epoch) {
        let rows = summaries.iter().map(|summary| {
            let population = &summary.population;
            let values = [population.fano.value, population.noise_corr.value, summary.modes.top_mode_share];
            [summary.layer.to_string()].into_iter().chain(values.map(format_value)).collect()
        });
        let table = format_table(["layer", "fano", "noise_corr", "top_mode_share"], rows);
        statistics_text += &format!("\nfold {fold}, epoch {epoch}:\n{table}");
    }
    frame.render_widget(
        Paragraph::new(statistics_text).block(Block::bordered().title("Latest statistics")),
        area,
    );
}
