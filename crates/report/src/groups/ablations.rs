//! Finds the networks of the paper's supplement, each of which differs from the reference in one setting.

use itertools::Itertools;
use mcctl_spec::OptimizerConfig;

use super::grouped_results::GroupedResults;
use super::model_group::ModelGroup;

/// The groups that differ from the reference in exactly one setting.
pub struct Ablations<'a> {
    /// By training dropout rate, ascending. Includes the reference.
    pub by_dropout: Vec<(f64, &'a ModelGroup<'a>)>,
    /// By L2 coefficient, ascending. Includes the reference.
    pub by_l2: Vec<(f64, &'a ModelGroup<'a>)>,
    /// Of the groups with at least two more layers, the one closest to twice the reference's depth.
    pub deeper_group: Option<&'a ModelGroup<'a>>,
    /// A group with a higher dropout rate after the last layer.
    pub dropout_after_last: Option<&'a ModelGroup<'a>>,
    /// The groups with one more layer and no dropout before it, by that layer's width, ascending.
    pub by_next_width: Vec<(usize, &'a ModelGroup<'a>)>,
}

impl<'a> Ablations<'a> {
    /// Finds the ablations of the reference group of `grouped_results`, excluding diverged groups.
    pub fn new(grouped_results: &'a GroupedResults<'a>) -> Self {
        let reference = grouped_results.get_reference();
        let (reference_architecture, reference_layer_count) =
            (&reference.training_config.architecture, reference.count_layers());
        let iter_groups_with_same_schedule = || {
            grouped_results.groups.iter().filter(|group| {
                (group.last_epoch, group.training_config.augmentation)
                    == (reference.last_epoch, reference.training_config.augmentation)
                    && !group.has_diverged()
            })
        };
        let iter_groups_with_same_training = || {
            iter_groups_with_same_schedule().filter(|group| {
                (group.training_config.weight_source, group.training_config.architecture.noise)
                    == (reference.training_config.weight_source, reference_architecture.noise)
            })
        };
        let iter_groups_with_same_channels = || {
            iter_groups_with_same_training().filter(|group| {
                group.training_config.architecture.channels == reference_architecture.channels
            })
        };
        let list_widths = |group: &ModelGroup| group.training_config.architecture.channels.concat();
        let list_block_widths = |group: &ModelGroup| {
            let blocks = group.training_config.architecture.channels.iter();
            blocks.map(|block| block.iter().copied().dedup().collect_vec()).collect_vec()
        };

        let by_dropout = iter_groups_with_same_channels().filter(|group| {
            group.get_optimizer().is_some()
                && group.has_default_dropout_sites()
                && reference.has_default_dropout_sites()
        });
        let by_dropout = by_dropout.map(|group| (group.training_config.architecture.dropout[0], group));
        let by_l2 = iter_groups_with_same_schedule()
            .filter(|group| group.training_config.architecture == *reference_architecture)
            .filter_map(|group| {
                let optimizer = group.get_optimizer()?;
                (OptimizerConfig { l2: optimizer.l2, ..reference.get_optimizer()? } == optimizer)
                    .then_some((optimizer.l2, group))
            });
        let deeper_groups = iter_groups_with_same_training().filter(|group| {
            group.count_layers() >= reference_layer_count + 2
                && group.has_default_dropout_sites()
                && reference.has_default_dropout_sites()
                && group.training_config.architecture.get_common_dropout_rate()
                    == reference_architecture.get_common_dropout_rate()
                && list_block_widths(group) == list_block_widths(reference)
        });
        let dropout_after_last = iter_groups_with_same_channels().find(|group| {
            let dropout_rates = &group.training_config.architecture.dropout;
            dropout_rates[..reference_layer_count - 1]
                == reference_architecture.dropout[..reference_layer_count - 1]
                && dropout_rates[reference_layer_count - 1]
                    > reference_architecture.dropout[reference_layer_count - 1]
        });
        let by_next_width = iter_groups_with_same_training().filter_map(|group| {
            let extends_reference = group.count_layers() == reference_layer_count + 1
                && list_widths(group).starts_with(&list_widths(reference))
                && group.training_config.architecture.dropout.starts_with(&reference_architecture.dropout);
            extends_reference.then(|| (list_widths(group)[reference_layer_count], group))
        });
        // These groups are compared with one another, so their pooling and dropout must be equal too.
        let groups_by_width = by_next_width.sorted_by_key(|entry| entry.0).collect_vec();
        let list_groups_with_same_layout = |&(_, layout_group): &(usize, &ModelGroup)| {
            let get_layout = |group: &ModelGroup| {
                let architecture = &group.training_config.architecture;
                (architecture.channels.iter().map(Vec::len).collect_vec(), architecture.dropout.clone())
            };
            groups_by_width
                .iter()
                .copied()
                .filter(|entry| get_layout(entry.1) == get_layout(layout_group))
                .collect_vec()
        };
        Self {
            by_dropout: by_dropout.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect(),
            by_l2: by_l2.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect(),
            deeper_group: deeper_groups
                .min_by_key(|group| group.count_layers().abs_diff(2 * reference_layer_count)),
            dropout_after_last,
            by_next_width: groups_by_width
                .iter()
                .rev()
                .map(list_groups_with_same_layout)
                .max_by_key(Vec::len)
                .unwrap_or_default(),
        }
    }
}
