//! Renders `index.html` from templates, which escape everything except the figures' SVG.

use anyhow::Result;
use itertools::Itertools;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use crate::escape::escape_controls_in_lines;
use crate::figures::{self, FigureSet};
use crate::file::ReportFile;
use crate::groups::GroupedResults;
use crate::methods;
use crate::scorecard::Scorecard;
use crate::status::{describe_duplicates, describe_incomplete_models, get_state_name};

const TEMPLATES: [(&str, &str); 6] = [
    ("style.css", include_str!("../templates/style.css")),
    ("base.html", include_str!("../templates/base.html")),
    ("macros.html", include_str!("../templates/macros.html")),
    ("index.html", include_str!("../templates/index.html")),
    ("recordings.html", include_str!("../templates/recordings.html")),
    ("comparison.html", include_str!("../templates/comparison.html")),
];
const MAX_LISTED_INCOMPLETE_MODELS: usize = 50;
const MAX_LISTED_VARIANTS: usize = 20;

/// Renders the page of a sweep's report.
pub fn render_sweep_page(
    grouped_results: &GroupedResults,
    scorecard: &Scorecard,
    figure_set: &FigureSet,
) -> Result<ReportFile> {
    let (results, plan) = (grouped_results.results, &grouped_results.results.plan);
    let group_contexts = figure_set.plotted_group_indices.iter().map(|&index| {
        let group = &grouped_results.groups[index];
        let variant_names = group.point_indices[1..].iter().filter_map(|&point_index| plan.points[point_index].variant_name.as_ref());
        context! {
            index,
            label => group.format_label(),
            network_count => group.models.len(),
            seed_count => group.models.keys().map(|replicate| replicate.0).dedup().count(),
            variants => variant_names.take(MAX_LISTED_VARIANTS).collect_vec(),
            arrays_path => group.load_array_statistics().first_replicate.is_some().then(|| figures::get_arrays_path(grouped_results, index)),
        }
    });
    let incomplete_model_descriptions = describe_incomplete_models(results);
    let template_context = context! {
        name => results.status.name,
        status => results.status,
        state => get_state_name(&results.status),
        model_count => plan.count_models(),
        duplicates => describe_duplicates(plan),
        scorecard,
        verdict_counts => scorecard.count_verdicts(),
        points => group_contexts.collect_vec(),
        omitted_point_count => grouped_results.groups.len() - figure_set.plotted_group_indices.len(),
        reference_index => grouped_results.reference_index,
        main_figures => figure_set.main_figures,
        trend_figures => figure_set.trend_figures,
        incomplete => incomplete_model_descriptions.iter().take(MAX_LISTED_INCOMPLETE_MODELS).collect_vec(),
        incomplete_count => incomplete_model_descriptions.len(),
        methods => methods::build_methods_paragraph(grouped_results.get_reference()),
        sweep_file => plan.source_text,
    };
    render_page("index.html", template_context)
}

/// Renders the template `template_name` with `template_context`, as `index.html`.
pub fn render_page(template_name: &str, template_context: Value) -> Result<ReportFile> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_trim_blocks(true);
    TEMPLATES.iter().try_for_each(|(name, source)| environment.add_template(name, source))?;
    let page_html = environment.get_template(template_name)?.render(template_context)?;
    Ok(ReportFile { path: "index.html".into(), bytes: escape_controls_in_lines(&page_html).into_bytes() })
}
