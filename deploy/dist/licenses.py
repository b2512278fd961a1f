"""licenses.py OUTPUT_DIRECTORY FILE...: collects the licenses of each FILE, and of the linked crates."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

# Debian's copyright files refer to these license texts by path.
COMMON_LICENSE_PATTERN = re.compile(r"/usr/share/common-licenses/[\w.-]*\w")
NOTICE_NAME_PATTERN = re.compile("licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def find_notices(file: Path) -> list[Path]:
    """Returns the license files of `file`, from its conda, Debian or RPM package, or from its directory."""
    library_name = re.split(r"\.|p?-r?\d", file.name)[0]
    for prefix in file.parents:
        for metadata_path in prefix.glob("conda-meta/*.json"):
            package = json.loads(metadata_path.read_text())
            if str(file.relative_to(prefix)) in package["files"]:
                return list(Path(package["extracted_package_dir"], "info/licenses").rglob("*"))
        for stem in (library_name, library_name.removeprefix("lib")):
            notices = [
                *prefix.glob(f"share/doc/{stem}*/copyright"),
                *prefix.glob(f"share/licenses/{stem}*/*"),
            ]
            if notices:
                return notices
    return list(file.parent.glob("LICENSE*"))


def run_cargo(*arguments: str) -> str:
    return subprocess.check_output(
        ["cargo", *arguments, "--locked", "--features", "mcctl-worker/tch"], text=True
    )


def collect_crate_notices() -> str:
    dependency_tree = run_cargo("tree", "--edges", "normal,no-proc-macro", "--prefix", "none")
    linked_crates = {tuple(line.split()[:2]) for line in dependency_tree.splitlines()}
    sections = []
    for crate in json.loads(run_cargo("metadata", "--format-version=1", "--filter-platform=host-tuple"))[
        "packages"
    ]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in linked_crates:
            sections.append(
                f"==== {crate['name']} {crate['version']} ({crate['license']}) {crate['repository']}"
            )
            files = sorted(Path(crate["manifest_path"]).parent.iterdir())
            sections += [
                path.read_text(errors="replace")
                for path in files
                if path.is_file() and NOTICE_NAME_PATTERN.match(path.name)
            ]
    return "\n\n".join(sections)


def main() -> None:
    output_directory, *files = map(Path, sys.argv[1:])
    output_directory.mkdir(parents=True)
    for file in files:
        notices = dict.fromkeys(path.read_text() for path in find_notices(file.resolve()) if path.is_file())
        if not notices:
            sys.exit(f"licenses: no license found for {file.resolve()}; put a LICENSE file in its directory")
        notice_text = "\n\n".join(notices)
        (output_directory / f"{file.name}.txt").write_text(notice_text)
        for common_license in filter(Path.exists, map(Path, COMMON_LICENSE_PATTERN.findall(notice_text))):
            shutil.copy(common_license, output_directory)
    (output_directory / "crates.txt").write_text(collect_crate_notices())


if __name__ == "__main__":
    main()
