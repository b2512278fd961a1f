//! Infers which directories are data set splits and which are classes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::splits::SplitKind;
use crate::source_files::SourceFile;

/// A file with the directory components that remain between the current root and the file.
#[derive(Clone)]
struct NestedFile<'a> {
    directories: Vec<String>,
    file: &'a SourceFile,
}

type FilesByDirectory<'a> = BTreeMap<String, Vec<NestedFile<'a>>>;

/// A split's name, and its files with their class names.
pub type SplitFiles<'a> = (String, Vec<(String, &'a SourceFile)>);

const CLASS_LAYOUT_HINT: &str = "if they are classes, move them all into a directory named train/";

fn is_train_or_test(directory: &str) -> bool {
    directory.eq_ignore_ascii_case("train") || directory.eq_ignore_ascii_case("test")
}

/// Returns the directories, at any depth, that contain `train/CLASS/` or `test/CLASS/`.
pub fn find_split_roots(files: &[SourceFile]) -> BTreeSet<PathBuf> {
    let find_root = |file: &SourceFile| {
        let class_parent = file.name.parent()?.parent()?;
        let depth =
            class_parent.iter().position(|directory| is_train_or_test(&directory.to_string_lossy()))?;
        Some(class_parent.iter().take(depth).collect())
    };
    files.iter().filter_map(find_root).collect()
}

/// Returns the splits in [`SplitKind`] order. Files outside every class directory are skipped.
pub fn detect_splits(files: &[SourceFile]) -> Result<Vec<SplitFiles<'_>>> {
    let roots = Vec::from_iter(find_split_roots(files));
    if let [first, second, ..] = &roots[..] {
        bail!("found two data sets, in {first:?} and {second:?}; specify the path of one of them");
    }
    let root = roots.first().cloned().unwrap_or_default();
    let mut top_level_directories = group_by_directory(files.iter().filter_map(|file| {
        let directories = file.name.strip_prefix(&root).ok()?.parent()?.iter();
        Some(NestedFile {
            directories: directories.map(|component| component.to_string_lossy().into_owned()).collect(),
            file,
        })
    }));
    // Archives often have a single top-level directory.
    while roots.is_empty()
        && top_level_directories.len() == 1
        && top_level_directories.values().any(|files| has_subdirectories(files))
    {
        top_level_directories = group_by_directory(top_level_directories.into_values().flatten());
    }
    if top_level_directories
        .iter()
        .any(|(name, files)| SplitKind::from_name(name).is_some() && has_subdirectories(files))
    {
        parse_split_layout(top_level_directories)
    } else {
        parse_class_layout(top_level_directories)
    }
}

/// Groups `files` by their first directory component, which is removed.
fn group_by_directory<'a>(files: impl IntoIterator<Item = NestedFile<'a>>) -> FilesByDirectory<'a> {
    let mut files_by_directory = FilesByDirectory::new();
    for mut nested_file in files.into_iter().filter(|nested_file| !nested_file.directories.is_empty()) {
        files_by_directory.entry(nested_file.directories.remove(0)).or_default().push(nested_file);
    }
    files_by_directory
}

fn has_subdirectories(files: &[NestedFile]) -> bool {
    files.iter().any(|nested_file| !nested_file.directories.is_empty())
}

fn label_files(files_by_directory: FilesByDirectory<'_>) -> impl Iterator<Item = (String, &SourceFile)> {
    files_by_directory.into_iter().flat_map(|(class, files)| {
        files.into_iter().map(move |nested_file| (class.clone(), nested_file.file))
    })
}

fn parse_split_layout(top_level_directories: FilesByDirectory<'_>) -> Result<Vec<SplitFiles<'_>>> {
    // Extracting per-split archives can produce train/train/CLASS/ and test/test/CLASS/.
    let has_repeated_split_directories = top_level_directories
        .iter()
        .filter(|(_, files)| has_subdirectories(files))
        .all(|(name, files)| files.iter().all(|nested_file| nested_file.directories.first() == Some(name)));
    let mut splits = BTreeMap::<SplitKind, SplitFiles>::new();
    for (name, mut files) in top_level_directories {
        if has_repeated_split_directories {
            files = group_by_directory(files.clone()).into_values().next().unwrap_or(files);
        }
        if !has_subdirectories(&files) && !is_train_or_test(&name) {
            continue;
        }
        let Some(kind) = SplitKind::from_name(&name) else {
            bail!(
                "{name}/ contains class directories, but only train/, val/ and test/ are read; move its \
                 images into one of those, or out of the data set"
            )
        };
        if let Some(unlabeled_file) = files.iter().find(|nested_file| nested_file.directories.is_empty()) {
            bail!(
                "{} is not in a class directory; move it into one, or out of the data set",
                unlabeled_file.file.name.display()
            );
        }
        let name = format!("{name}/");
        let (existing_name, labeled_files) = splits.entry(kind).or_insert((name.clone(), Vec::new()));
        ensure!(
            existing_name.eq_ignore_ascii_case(&name),
            "{existing_name} and {name} are names for the same split; merge them, or move one out of \
             the data set"
        );
        labeled_files.extend(label_files(group_by_directory(files)));
    }
    ensure!(
        splits.len() < 2 || splits.contains_key(&SplitKind::Train),
        "found validation and test images, but no train/ directory"
    );
    Ok(splits.into_values().collect())
}

fn parse_class_layout(top_level_directories: FilesByDirectory<'_>) -> Result<Vec<SplitFiles<'_>>> {
    // Of the split names, only `train` and `valid` are also plausible class names.
    let is_split_name = |name: &&String| {
        let name = name.to_lowercase();
        SplitKind::from_token(&name).is_some() && name != "train" && name != "valid"
    };
    let are_all_split_names = top_level_directories.len() > 1
        && top_level_directories.keys().all(|name| SplitKind::from_name(name).is_some());
    if let Some(name) = top_level_directories.keys().find(|name| are_all_split_names || is_split_name(name)) {
        bail!(
            "{name}/ is named like a split, but its images are not in class directories; move them \
             into class directories or out of the data set, or, if {name}/ is a class, move all \
             classes into a directory named train/"
        );
    }
    // Splits with unrecognized names would be mistaken for classes, so check for repeated subdirectories.
    let mut parent_by_subdirectory = HashMap::<&String, &String>::new();
    for (name, files) in &top_level_directories {
        let subdirectories = files.iter().filter_map(|nested_file| nested_file.directories.first()).dedup();
        let shared_subdirectories = Vec::from_iter(
            subdirectories
                .filter_map(|directory| Some((parent_by_subdirectory.insert(directory, name)?, directory))),
        );
        if let [(other_parent, first), (_, second), ..] = shared_subdirectories[..] {
            bail!(
                "{other_parent}/ and {name}/ could be splits or classes, because both contain {first}/ \
                 and {second}/; if they are splits, name them train/ and test/, and {CLASS_LAYOUT_HINT}"
            );
        }
    }
    Ok(if top_level_directories.is_empty() {
        Vec::new()
    } else {
        vec![("the data set".into(), label_files(top_level_directories).collect())]
    })
}
