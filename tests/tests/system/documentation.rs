//! Checks the sweep files, commands and links in the documentation.

use std::path::{Path, PathBuf};

use mcctl_spec::SweepFile;
use mcctl_system_tests::{TestContext, get_binary_path};

fn read_documentation_pages() -> Vec<(PathBuf, String)> {
    let repository_root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let documentation_paths =
        std::fs::read_dir(repository_root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = documentation_paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([repository_root.join("README.md")]);
    paths.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

fn extract_code_blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split(&format!("```{language}\n"))
        .skip(1)
        .map(|remainder| remainder.split("```").next().unwrap())
        .collect()
}

#[test]
fn tutorial_runs_as_written() {
    let (_, page) =
        read_documentation_pages().into_iter().find(|(path, _)| path.ends_with("first-sweep.md")).unwrap();
    let context = TestContext::default();
    context.write_file("first.toml", extract_code_blocks(&page, "toml")[0]);
    let shell_script = extract_code_blocks(&page, "sh").concat();
    for line in shell_script.lines().map(|line| line.split('#').next().unwrap().trim()) {
        context.run_ok(line.strip_prefix("mcctl ").unwrap());
    }
    assert!(
        context
            .read_file("comparison/index.html")
            .contains("Nearest: layer 3 at epoch 2 (model.dropout=0.5 fold 0)")
    );
    assert!(
        ["report", "analysis"]
            .iter()
            .all(|directory| context.resolve_path(directory).join("figures/tuning.svg").exists())
    );
}

#[test]
fn documented_sweep_files_and_commands_parse() {
    let (mut file_count, mut command_count) = (0, 0);
    for (path, page) in read_documentation_pages() {
        for sweep_toml in extract_code_blocks(&page, "toml") {
            SweepFile::parse(&path, sweep_toml).unwrap_or_else(|error| panic!("{error}"));
            file_count += 1;
        }
        for line in
            extract_code_blocks(&page, "sh").concat().lines().filter_map(|line| line.strip_prefix("mcctl "))
        {
            let arguments =
                line.split_whitespace().take_while(|argument| !["#", ">", "&&"].contains(argument));
            let output = std::process::Command::new(get_binary_path("mcctl"))
                .args(arguments)
                .arg("--help")
                .output()
                .unwrap();
            assert!(output.status.success(), "{}: mcctl {line}", path.display());
            command_count += 1;
        }
    }
    assert!(file_count > 5 && command_count > 20, "{file_count} files, {command_count} commands");
}

#[test]
fn every_link_resolves_to_a_page_and_heading() {
    let to_anchor = |heading: &str| {
        let filtered_heading = heading
            .trim()
            .to_lowercase()
            .replace(|character: char| !character.is_alphanumeric() && !" -".contains(character), "");
        filtered_heading.replace(' ', "-")
    };
    for (path, page) in read_documentation_pages() {
        let links = page.split("](").skip(1).map(|remainder| remainder.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file_name, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target_path =
                if file_name.is_empty() { path.clone() } else { path.with_file_name(file_name) };
            let has_heading = || {
                let target_markdown = std::fs::read_to_string(&target_path).unwrap();
                target_markdown
                    .lines()
                    .filter(|line| line.starts_with('#'))
                    .any(|line| to_anchor(line.trim_start_matches('#')) == anchor)
            };
            assert!(
                target_path.exists() && (anchor.is_empty() || has_heading()),
                "{}: {link}",
                path.display()
            );
        }
    }
}
