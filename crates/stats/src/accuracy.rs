//! Counts of correct classifications. They are integers, so they merge exactly in any order.

use std::ops::AddAssign;

use ndarray::{Array1, ArrayView1, ArrayView2};
use serde::{Deserialize, Serialize};

/// The number of correct predictions, and the total number of predictions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccuracyCounter {
    #[serde(rename = "correct")]
    pub correct_count: u64,
    #[serde(rename = "total")]
    pub total_count: u64,
}

impl AccuracyCounter {
    /// Counts the rows of `logits[trial, class]` whose largest logit is at index `label`.
    pub fn from_logits(logits: ArrayView2<f32>, label: usize) -> Self {
        let correct_count = logits.outer_iter().filter(|&trial| argmax(trial) == label).count();
        Self { correct_count: correct_count as u64, total_count: logits.nrows() as u64 }
    }

    /// Returns `correct_count / total_count`, or `None` if there are no predictions.
    pub fn compute_accuracy(self) -> Option<f64> {
        (self.total_count > 0).then(|| self.correct_count as f64 / self.total_count as f64)
    }
}

impl AddAssign for AccuracyCounter {
    fn add_assign(&mut self, other: Self) {
        self.correct_count += other.correct_count;
        self.total_count += other.total_count;
    }
}

/// A network's accuracy under three inference modes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccuracyCounts {
    /// One forward pass per image, without dropout.
    pub deterministic: AccuracyCounter,
    /// Each trial with dropout, classified separately.
    pub single_trial: AccuracyCounter,
    /// One prediction per image: the class with the largest mean softmax over its trials.
    pub averaged: AccuracyCounter,
}

impl AddAssign for AccuracyCounts {
    fn add_assign(&mut self, other: Self) {
        self.deterministic += other.deterministic;
        self.single_trial += other.single_trial;
        self.averaged += other.averaged;
    }
}

/// Single-trial accuracy with and without noise correlations. Shuffling permutes each unit's trials independently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShuffleCounts {
    /// No shuffling.
    pub intact: AccuracyCounter,
    /// Units of the last layer are shuffled before its max pooling.
    pub shuffled: AccuracyCounter,
    /// Units of the last layer are shuffled after its max pooling.
    pub shuffled_after_pool: AccuracyCounter,
}

impl AddAssign for ShuffleCounts {
    fn add_assign(&mut self, other: Self) {
        self.intact += other.intact;
        self.shuffled += other.shuffled;
        self.shuffled_after_pool += other.shuffled_after_pool;
    }
}

/// Accumulates the logits of one image's trials into [`AccuracyCounts`], one batch of trials at a time.
#[derive(Clone, Debug)]
pub struct AccuracyAccumulator {
    label: usize,
    single_trial: AccuracyCounter,
    softmax_sum: Array1<f64>,
}

impl AccuracyAccumulator {
    /// Creates an accumulator for an image of class `label`.
    pub fn new(label: usize, class_count: usize) -> Self {
        Self { label, single_trial: AccuracyCounter::default(), softmax_sum: Array1::zeros(class_count) }
    }

    /// Adds a batch of `logits[trial, class]`.
    pub fn add_trials(&mut self, logits: ArrayView2<f32>) {
        self.single_trial += AccuracyCounter::from_logits(logits, self.label);
        for trial in logits.outer_iter() {
            let max_logit = trial[argmax(trial)];
            let exponentials = trial.mapv(|logit| f64::from(logit - max_logit).exp());
            self.softmax_sum.scaled_add(exponentials.sum().recip(), &exponentials);
        }
    }

    /// Returns the image's counts. `logits_without_dropout` has one row, from the deterministic forward pass.
    pub fn finish(self, logits_without_dropout: ArrayView2<f32>) -> AccuracyCounts {
        AccuracyCounts {
            deterministic: AccuracyCounter::from_logits(logits_without_dropout, self.label),
            single_trial: self.single_trial,
            averaged: AccuracyCounter {
                correct_count: (argmax(self.softmax_sum.view()) == self.label).into(),
                total_count: 1,
            },
        }
    }
}

/// Returns the index of the maximum score, or the lowest such index if there is a tie.
fn argmax<T: PartialOrd>(scores: ArrayView1<T>) -> usize {
    (1..scores.len())
        .fold(0, |best_index, index| if scores[index] > scores[best_index] { index } else { best_index })
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::array;

    #[test]
    fn averaged_accuracy_uses_probabilities_not_logits() {
        let mut accumulator = AccuracyAccumulator::new(0, 2);
        accumulator.add_trials(array![[3.0, 0.0], [3.0, 0.0]].view());
        accumulator.add_trials(array![[0.0, 1000.0]].view());
        let counts = accumulator.finish(array![[0.0, 1.0]].view());
        assert_eq!(counts.single_trial, AccuracyCounter { correct_count: 2, total_count: 3 });
        assert_eq!(counts.averaged.compute_accuracy(), Some(1.0));
        assert_eq!(counts.deterministic.compute_accuracy(), Some(0.0));
        assert_eq!(AccuracyCounter::default().compute_accuracy(), None);
    }
}
