//! Suggests a fix for an unknown key.

use itertools::Itertools;
use strsim::damerau_levenshtein;

use super::keys::{KEYS, Section};

/// Names that other tools use, each with the name of the equivalent key.
const SYNONYMS: [(&str, &str); 7] = [
    ("lr", "learning_rate"),
    ("weight_decay", "l2"),
    ("augmentation", "augment"),
    ("mem", "memory"),
    ("walltime", "time"),
    ("gres", "gpus"),
    ("type", "kind"),
];
/// The edit distance assigned when one name contains all words of the other, as in `batch` and `batch_size`.
const WORD_MATCH_DISTANCE: usize = 2;
/// The minimum length of a stem that two names share, as in `drop` and `dropout`.
const MIN_STEM_LENGTH: usize = 4;

/// Returns the closest key that `section` allows if it is similar, and otherwise lists the table's keys.
pub(super) fn suggest_key(unknown_key: &str, section: Section) -> String {
    let unknown_key = unknown_key.to_lowercase();
    let (table, leaf) = split_key(&unknown_key);
    let leaf = SYNONYMS.iter().find(|(synonym, _)| *synonym == leaf).map_or(leaf, |&(_, name)| name);
    let keys = KEYS.iter().map(|key| key.name.as_str()).filter(|name| section.allows_key(name)).collect_vec();
    let table_names =
        keys.iter().filter_map(|key| Some(key.rsplit_once('.')?.0)).chain(["grid", "variant", "stimuli"]);
    let similar_keys = keys
        .iter()
        .copied()
        .chain(table_names)
        .filter_map(|key| Some((compute_edit_distances(table, leaf, key)?, key)));
    if let Some((_, key)) = similar_keys.min_by_key(|&(distance, _)| distance) {
        return format!("did you mean `{key}`?");
    }
    let leaf_names_text = keys.iter().filter_map(|key| key.strip_prefix(table)?.strip_prefix('.')).join(", ");
    if leaf_names_text.is_empty() {
        let top_level_names = keys.iter().filter_map(|key| key.split('.').next()).unique().join(", ");
        format!("the top-level names are {top_level_names}; `mcctl init` writes a file that shows every key")
    } else {
        format!("[{table}] takes {leaf_names_text}")
    }
}

/// Returns the edit distances from `leaf` and `table` to those of `key`, or `None` if the leaves are not similar.
///
/// Within `table` and its nested tables, a third of the characters may differ. Elsewhere only a fifth
/// may, because a key is rarely both misspelled and in the wrong table.
fn compute_edit_distances(table: &str, leaf: &str, key: &str) -> Option<(usize, usize)> {
    let (key_table, key_leaf) = split_key(key);
    let is_within_table = key_table.starts_with(table);
    let max_distance = leaf.len().max(key_leaf.len()) / if is_within_table { 3 } else { 5 };
    let is_word_match = is_within_table
        && (contains_words(leaf, key_leaf)
            || contains_words(key_leaf, leaf)
            || has_common_stem(leaf, key_leaf));
    let leaf_distance = match damerau_levenshtein(leaf, key_leaf) {
        distance if is_word_match => distance.min(WORD_MATCH_DISTANCE),
        distance if distance <= max_distance => distance,
        _ => return None,
    };
    Some((leaf_distance, damerau_levenshtein(table, key_table)))
}

/// Whether `name` contains every underscore-separated word of `part`.
fn contains_words(name: &str, part: &str) -> bool {
    part.split('_').all(|word| name.split('_').contains(&word))
}

/// Whether the shorter name, except perhaps its last character, is a prefix of the other.
fn has_common_stem(left: &str, right: &str) -> bool {
    let stem_length = left.bytes().zip(right.bytes()).take_while(|(a, b)| a == b).count();
    stem_length >= MIN_STEM_LENGTH && stem_length + 1 >= left.len().min(right.len())
}

/// Splits a dotted key into its table, which is empty at the top level, and its last component.
fn split_key(key: &str) -> (&str, &str) {
    key.rsplit_once('.').unwrap_or(("", key))
}
