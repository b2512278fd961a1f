//! Detects duplicate images and missing classes between a fold's test and training sets.

use std::hash::Hash;
use std::ops::Range;

use itertools::Itertools;

use crate::dataset::LabeledImages;

/// The result of comparing one fold's test set with its training set.
#[derive(Clone, Debug, PartialEq)]
pub struct FoldOverlap {
    pub test_count: usize,
    /// The number of test images whose pixels equal those of a training image, regardless of their labels.
    pub duplicate_count: usize,
    /// The classes that have test images but no training image, in ascending order.
    pub untrained_classes: Vec<u32>,
}

impl LabeledImages {
    /// Compares the test and training sets of each fold. `test_ranges` index the permutation for `seed`.
    pub fn get_fold_overlaps(&self, seed: u64, test_ranges: &[Range<usize>]) -> Vec<FoldOverlap> {
        let (permutation, hashes) = (self.get_fold_permutation(seed), self.hash_images());
        let (hash_counts, class_sizes) = (hashes.iter().counts(), self.labels.iter().counts());
        let get_overlap = |range: &Range<usize>| {
            let test_indices = &permutation[range.clone()];
            let duplicate_hash_counts =
                count_values(&hashes, test_indices).filter(|(hash, count)| *count < hash_counts[hash]);
            let test_only_class_counts = count_values(&self.labels, test_indices)
                .filter(|(class, count)| *count == class_sizes[class]);
            FoldOverlap {
                test_count: test_indices.len(),
                duplicate_count: duplicate_hash_counts.map(|(_, count)| count).sum(),
                untrained_classes: test_only_class_counts.map(|(&class, _)| class).sorted().collect(),
            }
        };
        test_ranges.iter().map(get_overlap).collect()
    }
}

/// Returns each distinct value at `indices` with its occurrence count.
fn count_values<'a, T: Eq + Hash>(
    values: &'a [T],
    indices: &[usize],
) -> impl Iterator<Item = (&'a T, usize)> {
    indices.iter().map(|&index| &values[index]).counts().into_iter()
}

#[cfg(test)]
mod tests {
    use mcctl_spec::{Digest, ImageShape, Split};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::folds::Fold;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn overlaps_match_brute_force_search(
            examples in prop::collection::vec((0..30u8, 0..12u32), 12..40),
            test_image_count in 0..12usize,
            test_range in (0..6usize, 6..12usize).prop_map(|(start, end)| start..end),
            seed: u64,
        ) {
            let (pixels, labels): (Vec<u8>, Vec<u32>) = examples.iter().copied().unzip();
            let shape = ImageShape { height: 1, width: 1, channel_count: 1 };
            let images = LabeledImages { shape, pixels: pixels.into(), labels, test_image_count };
            let actual = images.get_fold_overlaps(seed, std::slice::from_ref(&test_range));
            let split = Split { data_digest: Digest::default(), image_count: images.image_count(), seed, fold: 0, test_range };
            let Fold { train_indices: train, test_indices: test } = images.get_fold(&split);
            let [train, test] = [train, test].map(|indices| indices.iter().map(|&index| examples[index]).collect_vec());
            let duplicates = test.iter().filter(|test_example| train.iter().any(|train_example| train_example.0 == test_example.0));
            let test_only_examples = test.iter().filter(|test_example| train.iter().all(|train_example| train_example.1 != test_example.1));
            let expected = FoldOverlap {
                test_count: test.len(),
                duplicate_count: duplicates.count(),
                untrained_classes: test_only_examples.map(|test_example| test_example.1).sorted().dedup().collect(),
            };
            prop_assert_eq!(actual, [expected]);
        }
    }
}
