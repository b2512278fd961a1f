//! Rewrites a sweep file for another user: removes site-specific settings and local data paths.

use toml_edit::{DocumentMut, Item, Table, TomlError, value};

use crate::Plan;
use crate::settings::{Cluster, STORED_SWEEP_PREFIX};

/// These keys are hashed into every task id. The other `[cluster]` keys may contain commands and secrets.
const COMPUTE_KEYS: [&str; 3] = ["cluster.device", "cluster.backend", "cluster.precision"];

const CONTINUATION_HEADER: &str = "\
# This file continues an unpacked sweep: add analyses or epochs, and only the new tasks are computed.
# The images, the networks and the files at the paths below are read from the stored sweep.
# Configure your own cluster in [cluster]. Changing device, backend or precision retrains the networks.
";

impl Plan {
    /// Removes all `[cluster]` settings, except those that are hashed into task ids.
    pub fn strip_site_settings(self) -> Result<Self, TomlError> {
        let stripped_document = remove_keys(&self.source_text, |key| {
            key.starts_with("cluster.") && !COMPUTE_KEYS.contains(&key)
        })?;
        let cluster = Cluster { compute: self.cluster.compute, ..Cluster::default() };
        Ok(Self { source_text: stripped_document.to_string(), cluster, ..self })
    }

    /// Returns a sweep file that plans the same tasks, and reads its data from the stored sweep `sweep_id`.
    pub fn format_continuation_toml(&self, sweep_id: &str) -> Result<String, TomlError> {
        let sweep_toml = self.source_text.strip_prefix(CONTINUATION_HEADER).unwrap_or(&self.source_text);
        // `data.limit` was already applied to the stored data set.
        let mut document = remove_keys(sweep_toml, |key| key == "data.limit")?;
        set_string_value(&mut document, None, "name", &self.name);
        set_string_value(&mut document, Some("data"), "source", &format!("{STORED_SWEEP_PREFIX}{sweep_id}"));
        Ok(format!("{CONTINUATION_HEADER}{document}"))
    }
}

fn remove_keys(sweep_toml: &str, should_remove: fn(&str) -> bool) -> Result<DocumentMut, TomlError> {
    fn prune_table(item: &mut Item, prefix: &str, should_remove: fn(&str) -> bool) {
        let Some(table) = item.as_table_like_mut() else { return };
        for key in Vec::from_iter(table.iter().map(|(key, _)| key.to_owned())) {
            let name = format!("{prefix}{key}");
            match table.get_mut(&key) {
                Some(child) if !should_remove(&name) => {
                    prune_table(child, &format!("{name}."), should_remove)
                }
                _ => _ = table.remove(&key),
            }
        }
    }
    let mut document: DocumentMut = sweep_toml.parse()?;
    prune_table(document.as_item_mut(), "", should_remove);
    Ok(document)
}

fn set_string_value(document: &mut DocumentMut, table_name: Option<&str>, key: &str, new_value: &str) {
    let parent = match table_name {
        Some(table_name) => {
            document.remove(&format!("{table_name}.{key}"));
            document.entry(table_name).or_insert(Item::Table(Table::new()))
        }
        None => document.as_item_mut(),
    };
    // Replacing the value in place preserves the comments above it.
    if let Some(parent) = parent.as_table_like_mut() {
        match parent.get_mut(key) {
            Some(existing) => *existing = value(new_value),
            None => _ = parent.insert(key, value(new_value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::settings::{Cluster, DataSource, Precision};
    use crate::{DataSummary, ImageShape, PlanInputs, SweepFile};

    #[test]
    fn site_settings_and_source_are_removed_in_every_toml_syntax() {
        let parse_sweep_toml =
            |sweep_toml: &str| SweepFile::parse(Path::new("it's \"a\" name.toml"), sweep_toml).unwrap();
        let shape = ImageShape { height: 8, width: 8, channel_count: 1 };
        let (source, digest, class_names) = Default::default();
        let data = DataSummary { source, digest, shape, class_names, image_count: 60, test_image_count: 10 };
        let inputs = PlanInputs::new(data);
        for sweep_toml in [
            "[cluster]\nkind = 'slurm'\nprecision = 'f32'\n[cluster.slurm]\nsetup = 'SECRET'\n[data]\nsource = 'a'\nlimit = 60",
            "\u{feff}data = { limit = 60 }\r\ncluster = { kind = 'slurm', precision = 'f32', slurm.setup = 'SECRET' }\r\n",
            "'data.source' = 'a'\n'cluster.slurm'.qos = 'SECRET'\n'cluster.kind' = 'slurm'\n'cluster.precision' = 'f32'",
            "cluster.kind = 'local'\ncluster.precision = 'f32'\n[[cluster.kubernetes.tolerations]]\nkey = 'SECRET'",
        ] {
            let plan =
                parse_sweep_toml(sweep_toml).build_plan(&inputs).unwrap().strip_site_settings().unwrap();
            let continuation = parse_sweep_toml(&plan.format_continuation_toml("0a1b").unwrap());
            assert!(!format!("{plan:?}{}", continuation.source_text()).contains("SECRET"), "{sweep_toml}");
            let (data, mut cluster) = (&continuation.settings().data, Cluster::default());
            cluster.compute.precision = Precision::F32;
            assert_eq!((&data.source, data.image_limit), (&DataSource::Sweep("0a1b".into()), None));
            assert_eq!((&continuation.settings().cluster, &plan.cluster), (&cluster, &cluster));
            assert_eq!(continuation.settings().name.as_deref(), Some("it's \"a\" name"));
            let continuation_plan = continuation.build_plan(&inputs).unwrap();
            assert_eq!(
                (&continuation_plan.runs, &continuation_plan.format_continuation_toml("0a1b").unwrap()[..]),
                (&plan.runs, continuation.source_text())
            );
        }
    }
}
