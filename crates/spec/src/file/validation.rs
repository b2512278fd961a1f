//! Validation that depends on several keys, or on the decoded data.

use itertools::Itertools;

use super::error::ConfigError;
use super::sweep_file::{ResolvedPoint, SweepFile};
use crate::settings::{Backend, Choice, ClusterKind, Device, Dropout, Precision};
use crate::{DataSummary, LayerInfo, PlanInputs, find_parameter_steps};

const MAX_CONDITIONS: usize = 100_000;
const MAX_TRIAL_BUFFER_BYTES: usize = 16 << 30;

impl ResolvedPoint<'_> {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        self.validate_model()?;
        self.validate_scopes()?;
        self.validate_analyses()
    }

    fn validate_model(&self) -> Result<(), ConfigError> {
        let (model, fold_count) = (&self.settings.model, self.settings.data.fold_count);
        if let Dropout::PerLayer(rates) = &model.dropout
            && rates.len() != model.layer_count()
        {
            return Err(self.create_error(
                &["model.dropout"],
                format!("`model.dropout` has {} rates, for {} layers", rates.len(), model.layer_count()),
                "specify one rate per layer, or a single number; to compare rates, list them in [grid]",
            ));
        }
        if model.weights_path.is_some() && fold_count != 1 {
            return Err(self.create_error(
                &["model.weights"],
                format!("`model.weights` with `data.folds` = {fold_count} would test the weights on their training images"),
                "set `data.folds` to 1",
            ));
        }
        Ok(())
    }

    fn validate_scopes(&self) -> Result<(), ConfigError> {
        let last_epoch = self.settings.last_epoch();
        for (analysis_kind, scope) in self.settings.list_scopes() {
            if let Some(epoch) = scope.epochs.iter().flatten().find(|&&epoch| epoch > last_epoch) {
                let key = format!("{analysis_kind}.epochs");
                let fix = match self.settings.model.weights_path {
                    Some(_) => {
                        "remove the key: imported weights are not trained, and count as epoch 0".into()
                    }
                    None => format!("remove that epoch, or raise `train.epochs` to {epoch}"),
                };
                let problem =
                    format!("`{key}` includes epoch {epoch}, but training ends at epoch {last_epoch}");
                return Err(self.create_error(&[&key], problem, fix));
            }
            self.validate_folds(&format!("{analysis_kind}.folds"), &scope.folds)?;
        }
        self.validate_folds("folds", &self.settings.folds)
    }

    fn validate_folds(&self, key: &str, requested_folds: &Option<Vec<usize>>) -> Result<(), ConfigError> {
        let fold_count = self.settings.data.fold_count;
        requested_folds.iter().flatten().find(|&&fold| fold >= fold_count).map_or(Ok(()), |fold| {
            let problem = format!("`{key}` includes fold {fold}, but `data.folds` is {fold_count}");
            Err(self.create_error(&[key], problem, format!("use fold indices from 0 to {}", fold_count - 1)))
        })
    }

    /// One worker buffers all of the decoders' training rows, as 16-bit floats.
    fn validate_saturation_memory(&self, data: &DataSummary) -> Result<(), ConfigError> {
        let Some(config) = &self.settings.saturation else { return Ok(()) };
        let buffer_bytes = 2
            * config.train_image_count.min(data.image_count)
            * config.trial_count
            * self.settings.model.last_channel_count();
        if buffer_bytes <= MAX_TRIAL_BUFFER_BYTES {
            return Ok(());
        }
        let problem = format!(
            "`saturation` would buffer {} GiB of trials, and the limit is 16 GiB",
            buffer_bytes.div_ceil(1 << 30)
        );
        let keys = ["saturation.trials", "saturation.train_images", "saturation"];
        Err(self.create_error(&keys, problem, "lower `saturation.trials` or `saturation.train_images`"))
    }

    /// One worker buffers every layer's trials as 32-bit floats, and one layer's as 64-bit floats.
    fn validate_population(&self, inputs: &PlanInputs) -> Result<(), ConfigError> {
        let Some(config) = &self.settings.population else { return Ok(()) };
        let layers = self.settings.build_architecture(&inputs.data).list_recorded_layers();
        let neuron_counts = layers.iter().map(LayerInfo::neuron_count);
        let bytes_per_trial = 4 * neuron_counts.clone().sum::<usize>() + 8 * neuron_counts.max().unwrap_or(0);
        let buffer_bytes = inputs.resolve_stimuli(&config.variability, inputs.data.image_count).count()
            * config.variability.trial_count
            * bytes_per_trial;
        if buffer_bytes > MAX_TRIAL_BUFFER_BYTES {
            let problem = format!(
                "`population` would buffer {} GiB of trials, and the limit is 16 GiB",
                buffer_bytes.div_ceil(1 << 30)
            );
            let keys = ["population.trials", "population.stimuli", "population"];
            return Err(self.create_error(&keys, problem, "lower `population.trials`, or use fewer stimuli"));
        }
        let Some(parameter) =
            config.parameter.as_ref().filter(|_| inputs.find_stimulus_steps(config).is_none())
        else {
            return Ok(());
        };
        let parameter_steps = inputs
            .find_stimulus_table(&config.variability)
            .into_iter()
            .flat_map(|table| find_parameter_steps(&table.parameters));
        let fix = match parameter_steps.map(|(name, _)| format!("{name:?}")).join(" or ") {
            names if names.is_empty() => {
                "use a [stimuli.NAME] set in which one numeric parameter varies at a time".into()
            }
            names => format!("set `population.parameter` to {names}"),
        };
        let problem = format!(
            "`population.parameter`: no two stimuli differ only in a numeric parameter named {parameter:?}"
        );
        Err(self.create_error(&["population.parameter"], problem, fix))
    }

    fn validate_analyses(&self) -> Result<(), ConfigError> {
        let model = &self.settings.model;
        for (analysis_kind, config) in self.settings.list_variability_tables() {
            if model.layer_count() < 2 {
                let problem =
                    "`model.channels` has one layer, which precedes all dropout and has zero variance";
                return Err(self.create_error(
                    &["model.channels"],
                    problem,
                    format!("add a layer, or remove [{analysis_kind}]"),
                ));
            }
            let epoch_count = config.scope.epochs.as_ref().map_or(1, Vec::len);
            let rate_count = config.scope.test_dropout.as_ref().map_or(1, Vec::len);
            let condition_count = epoch_count * rate_count * config.contrast.len() * config.input_noise.len();
            if condition_count > MAX_CONDITIONS {
                let problem = format!(
                    "`{analysis_kind}` has {condition_count} conditions, and the limit is {MAX_CONDITIONS}"
                );
                return Err(self.create_error(
                    &[analysis_kind.as_str(), &format!("{analysis_kind}.contrast")],
                    problem,
                    "list fewer values in `epochs`, `test_dropout`, `contrast` or `input_noise`",
                ));
            }
        }
        let population_sizes =
            self.settings.saturation.iter().flat_map(|config| config.neuron_counts.iter().flatten());
        match population_sizes.max() {
            Some(&size) if size > model.last_channel_count() => Err(self.create_error(
                &["saturation.neurons"],
                format!(
                    "`saturation.neurons` requests {size} neurons, but the last layer has {}",
                    model.last_channel_count()
                ),
                "request fewer neurons, or increase the last channel count in `model.channels`",
            )),
            _ => Ok(()),
        }
    }
}

impl SweepFile {
    pub(super) fn validate_cluster(&self) -> Result<(), ConfigError> {
        let cluster = &self.settings.cluster;
        let table_name = format!("cluster.{}", cluster.kind.as_str());
        let launcher_key = self
            .base_assignments
            .iter()
            .map(|assignment| assignment.key.name.as_str())
            .find(|key| key.starts_with("cluster.") && key.matches('.').count() == 2);
        if let Some(key) = launcher_key.filter(|_| !self.is_key_set("cluster.kind")) {
            let fix =
                format!("set `cluster.kind` to {:?} or \"local\"", key.split('.').nth(1).unwrap_or_default());
            return Err(self.create_error(key, format!("`{key}` is set, but `cluster.kind` is not"), fix));
        }
        if cluster.kind == ClusterKind::Kubernetes && cluster.kubernetes.image.is_none() {
            let fix = "set `cluster.kubernetes.image` to an image built from deploy/kubernetes/Containerfile";
            return Err(self.create_error("cluster.kind", "`cluster.kubernetes.image` is missing", fix));
        }
        let requires_gpu = cluster.compute.device == Device::Cuda;
        if requires_gpu && cluster.compute.backend == Backend::Native {
            let problem = "`cluster.backend` = \"native\" runs on CPUs, but `cluster.device` is \"cuda\"";
            return Err(self.create_error("cluster.backend", problem, "set either key to \"auto\""));
        }
        if cluster.compute.precision == Precision::I16
            && (requires_gpu || cluster.compute.backend == Backend::Tch)
        {
            let problem = "`cluster.precision` = \"i16\" needs the native back end, on a CPU";
            return Err(self.create_error(
                "cluster.precision",
                problem,
                "set `cluster.precision` to \"auto\", \"f32\" or \"bf16\"",
            ));
        }
        if cluster.kind != ClusterKind::Local
            && requires_gpu
            && cluster.get_gpu_count() == 0
            && !cluster.slurm.has_gpu_option()
        {
            let key = format!("{table_name}.gpus");
            return Err(self.create_error(
                &key,
                format!("`{key}` is 0, but `cluster.device` is \"cuda\""),
                format!("set `{key}` to 1"),
            ));
        }
        Ok(())
    }

    pub(crate) fn validate_stimuli(&self, inputs: &PlanInputs) -> Result<(), ConfigError> {
        // Stimulus tables are looked up by image digest, so two tables with one digest would be ambiguous.
        let parameterized_tables = inputs.stimulus_tables.iter().filter(|table| !table.parameters.is_empty());
        if let Some((first, second)) = parameterized_tables.tuple_combinations().find(|(first, second)| {
            first.images_digest == second.images_digest && first.parameters != second.parameters
        }) {
            let problem =
                format!("the set has the same images as `stimuli.{}`, but different parameters", first.name);
            return Err(self.create_stimulus_set_error(
                &second.name,
                problem,
                "keep one set, with all the parameters",
            ));
        }
        self.resolve_points().try_for_each(|point| point.validate_population(inputs))
    }

    /// Checks the folds, the pooling depth and the memory limits against the decoded data set.
    pub fn validate_against_data(&self, data: &DataSummary) -> Result<(), ConfigError> {
        let (fold_count, image_count) = (self.settings.data.fold_count, data.image_count);
        if fold_count > image_count {
            let problem = format!("`data.folds` is {fold_count}, but there are only {image_count} images");
            return Err(self.create_error("data.folds", problem, "use fewer folds or more images"));
        }
        if fold_count == 1 && !(1..image_count).contains(&data.test_image_count) {
            let problem = "`data.folds` = 1 requires images in both `train` and `test`";
            return Err(self.create_error(
                "data.folds",
                problem,
                "add the missing images, or use more folds",
            ));
        }
        self.resolve_points().try_for_each(|point| point.validate_saturation_memory(data))?;
        let max_pool_count = data.shape.height.min(data.shape.width).ilog2() as usize;
        self.resolve_points().try_for_each(|point| match point.settings.model.channels.len() {
            pool_count if pool_count > max_pool_count => Err(point.create_error(
                &["model.channels", "data.source"],
                format!(
                    "`model.channels` has {pool_count} groups, but {} images allow only {max_pool_count} max pools",
                    data.shape
                ),
                format!("use at most {max_pool_count} groups: each one halves the image"),
            )),
            _ => Ok(()),
        })
    }
}
