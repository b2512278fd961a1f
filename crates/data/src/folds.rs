//! Seeded, class-stratified subsets and cross-validation folds.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use mcctl_spec::Split;
use mcctl_spec::random::{RngKey, RngPurpose};

use crate::dataset::{Dataset, LabeledImages};

/// The image indices of one fold. Both lists are in a seeded order in which every prefix is stratified, so
/// the first n of either list are a random sample.
#[derive(Clone, Debug, PartialEq)]
pub struct Fold {
    pub train_indices: Vec<usize>,
    pub test_indices: Vec<usize>,
}

/// Returns the total image count and the count of predefined test images after applying `limit`.
pub fn compute_subset_sizes(
    image_count: usize,
    test_image_count: usize,
    limit: Option<usize>,
) -> (usize, usize) {
    let Some(limit) = limit.filter(|&limit| limit < image_count) else {
        return (image_count, test_image_count);
    };
    let test_count = (limit * test_image_count).div_ceil(image_count);
    (limit, test_count.min(limit - 1))
}

/// Selects at most `limit` images, balanced across classes as far as the class sizes allow.
#[derive(Clone, Copy, Debug, Default)]
pub struct SubsetOptions {
    pub limit: Option<usize>,
    pub seed: u64,
}

impl Dataset {
    /// Returns the data set with only the images that `options` selects.
    pub fn select_subset(self, options: SubsetOptions) -> Self {
        Self { images: self.images.select_subset(options), ..self }
    }
}

impl LabeledImages {
    /// Returns the images that `options` selects, in their original order.
    pub fn select_subset(self, options: SubsetOptions) -> Self {
        if options.limit.is_none_or(|limit| limit >= self.image_count()) {
            return self;
        }
        let (selected_indices, images) = self.select_indices(options);
        Self {
            pixels: selected_indices
                .iter()
                .map(|&index| self.get_image(index))
                .collect::<Vec<_>>()
                .concat()
                .into(),
            ..images
        }
    }

    /// Returns the subset's indices, and the subset with labels but no pixels. Does not read `self.pixels`.
    pub(crate) fn select_indices(&self, SubsetOptions { limit, seed }: SubsetOptions) -> (Vec<usize>, Self) {
        let (image_count, test_image_count) =
            compute_subset_sizes(self.image_count(), self.test_image_count, limit);
        let key = RngKey::new(seed, RngPurpose::Subset);
        // The two splits iterate over the classes in opposite orders, so that their remainders cancel.
        let select_round_robin = |range: Range<usize>, count: usize, direction: i64| {
            let mut ranked_images = self.rank_images_by_class(range, key);
            ranked_images.sort_by_key(|image| (image.rank, direction * i64::from(self.labels[image.index])));
            let mut selected_indices: Vec<usize> =
                ranked_images.iter().take(count).map(|image| image.index).collect();
            selected_indices.sort_unstable();
            selected_indices
        };
        let [train_range, test_range] = self.get_split_ranges();
        let selected_indices = [
            select_round_robin(train_range, image_count - test_image_count, 1),
            select_round_robin(test_range, test_image_count, -1),
        ]
        .concat();
        let labels = selected_indices.iter().map(|&index| self.labels[index]).collect();
        (selected_indices, Self { shape: self.shape, pixels: Bytes::new(), labels, test_image_count })
    }

    /// Returns the fold that `split` defines. Every test set is a range of one seeded permutation, so the
    /// folds' test sets partition the images.
    pub fn get_fold(&self, split: &Split) -> Fold {
        let mut train_indices = self.get_fold_permutation(split.seed);
        let test_indices = train_indices.drain(split.test_range.clone()).collect();
        Fold { train_indices, test_indices }
    }

    /// Returns the stratified permutation of all image indices for `seed`, with the predefined test images first.
    pub(crate) fn get_fold_permutation(&self, seed: u64) -> Vec<usize> {
        let key = RngKey::new(seed, RngPurpose::Folds);
        let interleave_classes = |range: Range<usize>| {
            let mut ranked_images = self.rank_images_by_class(range, key);
            let get_class_quantile =
                |image: &RankedImage| ((2 * image.rank as u128 + 1) << 64) / (2 * image.class_size as u128);
            ranked_images
                .sort_by_cached_key(|image| (get_class_quantile(image), key.random_u64(image.index as u64)));
            ranked_images.into_iter().map(|image| image.index)
        };
        let [train_range, test_range] = self.get_split_ranges();
        interleave_classes(test_range).chain(interleave_classes(train_range)).collect()
    }

    fn get_split_ranges(&self) -> [Range<usize>; 2] {
        [0..self.train_image_count(), self.train_image_count()..self.image_count()]
    }

    fn rank_images_by_class(&self, range: Range<usize>, key: RngKey) -> Vec<RankedImage> {
        let mut indices_by_class = BTreeMap::<u32, Vec<usize>>::new();
        range.clone().for_each(|index| indices_by_class.entry(self.labels[index]).or_default().push(index));
        let mut ranked_images = Vec::with_capacity(range.len());
        for (class, mut class_indices) in indices_by_class {
            key.fold_in(range.start).fold_in(class as usize).shuffle(&mut class_indices);
            let class_size = class_indices.len();
            ranked_images.extend(class_indices.into_iter().enumerate().map(|(rank, index)| RankedImage {
                index,
                rank,
                class_size,
            }));
        }
        ranked_images
    }
}

/// An image's rank in a seeded permutation of its class.
struct RankedImage {
    index: usize,
    rank: usize,
    class_size: usize,
}

#[cfg(test)]
mod tests {
    use super::*;
    use mcctl_spec::{Digest, ImageShape};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn create_images(labels: Vec<u32>, test_image_count: usize) -> LabeledImages {
        let pixels = labels.iter().map(|&label| label as u8).collect();
        LabeledImages {
            shape: ImageShape { height: 1, width: 1, channel_count: 1 },
            pixels,
            labels,
            test_image_count,
        }
    }

    fn create_fold(images: &LabeledImages, seed: u64, fold_index: usize, fold_count: usize) -> Fold {
        let image_count = images.image_count();
        let test_range = fold_index * image_count / fold_count..(fold_index + 1) * image_count / fold_count;
        images.get_fold(&Split {
            data_digest: Digest::default(),
            image_count,
            seed,
            fold: fold_index,
            test_range,
        })
    }

    fn count_class_sizes(images: &LabeledImages, indices: &[usize]) -> Vec<usize> {
        (0..10).map(|class| indices.iter().filter(|&&index| images.labels[index] == class).count()).collect()
    }

    #[test]
    fn six_folds_start_with_the_official_split_and_are_balanced() {
        let images = create_images((0..600).map(|index| index % 10).collect(), 100);
        assert!(create_fold(&images, 0, 0, 6).test_indices.iter().all(|&index| index >= 500));
        (0..6).for_each(|index| {
            assert_eq!(count_class_sizes(&images, &create_fold(&images, 0, index, 6).test_indices), [10; 10])
        });
        assert_ne!(create_fold(&images, 0, 1, 6), create_fold(&images, 1, 1, 6));
    }

    #[test]
    fn subset_is_balanced_and_keeps_pixels_with_their_labels() {
        let subset = create_images((0..600).map(|index| index % 10).collect(), 100)
            .select_subset(SubsetOptions { limit: Some(100), seed: 3 });
        assert_eq!(count_class_sizes(&subset, &Vec::from_iter(0..100)), [10; 10]);
        assert_eq!(subset.test_image_count, 17);
        assert!(subset.labels.iter().zip(&subset.pixels).all(|(&label, &pixel)| label == u32::from(pixel)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn folds_partition_the_images(
            labels in prop::collection::vec(0..5u32, 12..90),
            test_image_count in 0..12usize,
            fold_count in 2..12usize,
            limit in 12..100usize,
            seed: u64,
        ) {
            let images = create_images(labels.clone(), test_image_count).select_subset(SubsetOptions { limit: Some(limit), seed });
            prop_assert_eq!(images.image_count(), limit.min(labels.len()));
            let all_indices = Vec::from_iter(0..images.image_count());
            let mut all_test_indices = Vec::new();
            for Fold { train_indices: train, test_indices: test } in (0..fold_count).map(|index| create_fold(&images, seed, index, fold_count)) {
                let mut combined_indices = [&train[..], &test].concat();
                combined_indices.sort_unstable();
                prop_assert_eq!(&combined_indices, &all_indices);
                all_test_indices.extend(test);
            }
            all_test_indices.sort_unstable();
            prop_assert_eq!(all_test_indices, all_indices);
        }
    }
}
