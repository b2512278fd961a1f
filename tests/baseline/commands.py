"""Times every command and analysis at a typical size and at 10x, and checks the estimates of `plan`.

mcctl was not tuned on these networks or images. Exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from harness import Check, Workspace, format_cluster_table, open_workspace, print_checks

BINARY_DIRECTORY = Path(__file__).parents[2] / "target/release"
NETWORKS = {"narrow": [[12, 12], [24, 24]], "wide": [[40, 40], [80, 80], [160]]}
# Each function takes a multiple of the typical size.
ANALYSES: dict[str, Callable[[int], str]] = {
    "training": lambda scale: f"train.epochs = {scale}",
    "variability": lambda scale: f"variability = {{ stimuli = {30 * scale}, trials = 300 }}",
    "population": lambda scale: f"population = {{ stimuli = 10, trials = {300 * scale} }}",
    "accuracy": lambda scale: f"accuracy = {{ images = 1000, trials = {5 * scale} }}",
    "shuffle": lambda scale: f"shuffle = {{ images = {30 * scale}, trials = 200 }}",
    "saturation": lambda scale: (
        f"saturation = {{ train_images = 500, test_images = 200, trials = {10 * scale} }}"
    ),
}
MAX_ESTIMATE_RATIO = 2
# `plan` excludes worker startup, about one second, so shorter runs are not checked.
MIN_ESTIMATED_SECONDS = 2.0


def time_command(workspace: Workspace, command_line: str) -> float:
    start_time = time.perf_counter()
    workspace.run_mcctl(*command_line.split())
    return time.perf_counter() - start_time


def count_stored_bytes(workspace: Workspace) -> int:
    return sum(path.stat().st_size for path in workspace.home.rglob("*") if path.is_file())


def write_images(workspace: Workspace) -> None:
    rng = np.random.default_rng(0)
    labels = np.arange(5000) % 5
    images = rng.integers(0, 200, (5000, 24, 24, 3)) + rng.integers(0, 56, (5, 24, 24, 3))[labels]
    x, y = np.split(images.astype(np.uint8), [4000]), np.split(labels, [4000])
    np.savez(workspace.directory / "images.npz", x_train=x[0], y_train=y[0], x_test=x[1], y_test=y[1])


def format_sweep(network_name: str, *lines: str) -> str:
    header = f"data = {{ source = 'images.npz', folds = 1 }}\nmodel.channels = {NETWORKS[network_name]}\n"
    return header + format_cluster_table() + "\n".join(lines)


def bench_analyses(binary_directory: Path) -> Iterator[Check]:
    core_count = len(os.sched_getaffinity(0))
    for network_name in NETWORKS:
        with open_workspace(binary_directory) as workspace:
            write_images(workspace)
            workspace.run_sweep(format_sweep(network_name, "train.epochs = 1"))
            for analysis, format_table in ANALYSES.items():
                # Training uses a new seed, so no result is reused. The analyses share one trained network.
                settings_template = "seed = {0}" if analysis == "training" else "train.epochs = 1"
                run_seconds = []
                for scale in (1, 10):
                    (workspace.directory / "sweep.toml").write_text(
                        format_sweep(network_name, settings_template.format(scale), format_table(scale))
                    )
                    estimated_core_seconds = json.loads(workspace.run_mcctl("plan", "sweep.toml", "--json"))[
                        "estimated_core_seconds"
                    ]
                    run_seconds.append(time_command(workspace, "run sweep.toml --out report"))
                ratio = estimated_core_seconds / (core_count * run_seconds[1])
                is_within_tolerance = (
                    1 / MAX_ESTIMATE_RATIO <= ratio <= MAX_ESTIMATE_RATIO
                    if run_seconds[1] >= MIN_ESTIMATED_SECONDS
                    else None
                )
                measured = f"{run_seconds[0]:.2f} s, and {run_seconds[1]:.2f} s at 10x; "
                measured += f"estimated/actual {ratio:.2f}"
                yield Check(f"{analysis}, {network_name}", is_within_tolerance, measured)


def bench_commands(binary_directory: Path, seed_count: int) -> Iterator[Check]:
    with open_workspace(binary_directory) as workspace:
        write_images(workspace)
        analyses_toml = (
            "variability = { epochs = [0, 1], stimuli = 20, trials = 100 }\n"
            "shuffle = { images = 20, trials = 20 }"
        )
        sweep_toml = format_sweep(
            "narrow", "train.epochs = 1", analyses_toml, f"grid.seed = {list(range(seed_count))}"
        )
        (workspace.directory / "sweep.toml").write_text(sweep_toml)
        plan = json.loads(workspace.run_mcctl("plan", "sweep.toml", "--json"))
        command_lines = [
            "plan sweep.toml",
            "submit sweep.toml",
            "status",
            "workers",
            "wait sweep",
            "logs",
            "report sweep --out report",
            "export sweep --model seed=0 --trials --out exported",
            "analyze exported/layer_4.npy --out analysis",
            "compare sweep exported/layer_4.npy --out comparison",
            "pack sweep --out sweep.mcctl",
            "unpack sweep.mcctl --out unpacked.toml",
            "gc",
            "doctor",
        ]
        seconds_by_command = {line.split()[0]: time_command(workspace, line) for line in command_lines}
        yield Check(
            f"{seed_count} models",
            None,
            ", ".join(f"{name} {elapsed:.2f} s" for name, elapsed in seconds_by_command.items()),
        )
        ratio = plan["estimated_bytes"] / count_stored_bytes(workspace)
        yield Check(
            f"{seed_count} models, disk",
            1 / MAX_ESTIMATE_RATIO <= ratio <= MAX_ESTIMATE_RATIO,
            f"estimated/actual {ratio:.2f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary-directory", type=Path, default=BINARY_DIRECTORY)
    binary_directory = parser.parse_args().binary_directory
    check_groups = [
        bench_analyses(binary_directory),
        bench_commands(binary_directory, 3),
        bench_commands(binary_directory, 30),
    ]
    sys.exit(0 if print_checks(check for group in check_groups for check in group) else 1)


if __name__ == "__main__":
    main()
