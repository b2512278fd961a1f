//! The `plan` command.

use std::path::{Path, PathBuf};

use indicatif::{BinaryBytes, DecimalBytes};
use mcctl_client::{Client, PeakMemory, SweepEstimate, read_sweep_file};
use mcctl_report::{format_count, format_table};
use serde_json::{Value, json};

use crate::error::Result;
use crate::format::format_duration;
use crate::output::{print_json, print_line};

const MAX_LISTED_POINT_COUNT: usize = 20;

/// Validate a sweep file, and show its models, tasks, and estimated run time, memory and disk usage
#[derive(clap::Args)]
pub struct PlanArgs {
    /// The sweep file
    #[arg(value_name = "FILE")]
    sweep_path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl PlanArgs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let estimate = client.estimate_sweep(&read_sweep_file(&self.sweep_path)?).await?;
        if self.json {
            return print_json(&build_estimate_json(&estimate));
        }
        print_line(format_estimate(&estimate, client.store().root()))?;
        let plan = &estimate.plan;
        if plan.points.len() > 1 {
            print_line("")?;
            plan.points
                .iter()
                .take(MAX_LISTED_POINT_COUNT)
                .try_for_each(|point| print_line(plan.describe_point(point)))?;
        }
        if plan.points.len() > MAX_LISTED_POINT_COUNT {
            print_line(format!("and {} more", plan.points.len() - MAX_LISTED_POINT_COUNT))?;
        }
        estimate.launch_preview.map_or(Ok(()), |preview| print_line(format!("\n{preview}")))
    }
}

fn build_estimate_json(estimate: &SweepEstimate) -> Value {
    let plan = &estimate.plan;
    json!({
        "name": plan.name,
        "images": plan.data.image_count,
        "folds": plan.fold_count,
        "points": plan.points.len(),
        "models": plan.count_models(),
        "tasks": estimate.task_count,
        "tasks_done": estimate.completed_task_count,
        "estimated_core_seconds": estimate.core_seconds.ceil(),
        "estimated_bytes": estimate.disk_bytes,
        "estimated_memory_bytes": estimate.peak_memory.bytes,
        "minimum_memory_bytes": estimate.peak_memory.min_bytes,
        "augment": estimate.augmentations,
        "launch": estimate.launch_preview,
    })
}

fn format_estimate(estimate: &SweepEstimate, home_directory: &Path) -> String {
    let (plan, data) = (&estimate.plan, &estimate.plan.data);
    let data_text = format!(
        "{}{}: {} images, {}, {} classes",
        data.source,
        if estimate.needs_download { ", to be downloaded" } else { "" },
        data.image_count,
        data.shape,
        data.class_names.len()
    );
    let model_text = format!(
        "{} ({}, {})",
        plan.count_models(),
        format_count(plan.points.len(), "point"),
        format_count(plan.fold_count, "fold")
    );
    let augmentation_text = match &estimate.augmentations[..] {
        [] => "none".into(),
        [augmentation] => augmentation.to_string(),
        augmentations => format!("{} distinct configurations", augmentations.len()),
    };
    let memory_text = match estimate.peak_memory {
        PeakMemory { task_kind: None, .. } => "none".into(),
        PeakMemory { task_kind: Some(task_kind), bytes, min_bytes } => format!(
            "approximately {} at the peak of the largest task ({task_kind}); a worker requires at least {}",
            BinaryBytes(bytes as u64),
            BinaryBytes(min_bytes as u64)
        ),
    };
    let rows = [
        ("data", data_text),
        ("models", model_text),
        ("augment", augmentation_text),
        (
            "tasks",
            format!("{}, with {} already computed", estimate.task_count, estimate.completed_task_count),
        ),
        ("time", format!("approximately {} of single-core CPU time", format_duration(estimate.core_seconds))),
        ("memory", memory_text),
        (
            "disk",
            format!(
                "approximately {} in {}",
                DecimalBytes(estimate.disk_bytes as u64),
                home_directory.display()
            ),
        ),
    ];
    format_table(["sweep", &plan.name], rows.map(|(label, text)| vec![label.into(), text]))
}
