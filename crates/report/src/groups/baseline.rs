//! The quantities that a model group derives from its baseline test condition.

use mcctl_stats::{AccuracyCounts, Bounds};

use super::arrays::ArrayStatistics;
use super::epoch_series::LayerSummaries;
use super::model_group::ModelGroup;
use super::sample::Sample;

impl ModelGroup<'_> {
    /// Returns single-trial accuracy at the training rate. At epoch 0, only `[accuracy]` measures it.
    pub fn sample_test_accuracy(&self, epoch: u32) -> Sample {
        if epoch > 0 {
            return self
                .sample_training_metric(epoch, |summary| summary.test_accuracy.compute_accuracy())
                .with_bounds(Bounds::FRACTION);
        }
        let epoch_series = self.select_baseline::<AccuracyCounts>();
        let is_training_rate = epoch_series.condition.dropout_rate
            == self.training_config.architecture.get_common_dropout_rate();
        if is_training_rate { epoch_series.sample_single_trial_accuracy(epoch) } else { Sample::default() }
    }

    /// Describes the images and trials of [`Self::sample_test_accuracy`] at `epoch`.
    pub fn describe_test_accuracy(&self, epoch: u32) -> String {
        match epoch {
            0 => self.select_baseline::<AccuracyCounts>().describe_sampling(),
            _ => "1 trial of every test image".into(),
        }
    }

    /// Loads the arrays from the store on first use. The initializer must not use rayon, whose work stealing could
    /// re-enter it and deadlock.
    pub fn load_array_statistics(&self) -> &ArrayStatistics {
        self.array_statistics.get_or_init(|| {
            let epoch_series = self.select_baseline::<LayerSummaries>();
            let epoch = epoch_series.find_last_measured_epoch();
            ArrayStatistics::load(self.results, epoch, epoch_series.iter_measurements(epoch))
        })
    }
}
