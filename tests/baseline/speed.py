"""Benchmarks `mcctl run` end to end against the PyTorch baseline, running each workload on both in order."""

import argparse
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from itertools import chain
from pathlib import Path

from PIL import Image

from harness import Check, format_cluster_table, measure_baseline, open_workspace, print_checks, quote_path
from verify import BINARY_DIRECTORY, format_data_table

MAX_MEGABYTES = {"mcctl-worker": 2000, "mcctl": 200}
CPU_FLAGS = Path("/proc/cpuinfo").read_text().split()
# The fraction of the required speedup that applies to shapes that mcctl was not tuned on.
MIN_UNTUNED_FRACTION = 0.75
# Sweeps on other shapes are sized so that the baseline runs for approximately this many seconds.
BASELINE_SECONDS = 50
SYNTHETIC_IMAGE_COUNTS = {"train": 5000, "test": 1000}


@dataclass
class Shape:
    groups: list[list[int]]
    image_size: int = 32
    channel_count: int = 3
    dropout_rate: float = 0.5
    batch_size: int = 32


PAPER_SHAPE = Shape([[64, 64], [128, 128], [256, 256]])
SHAPES = {
    "the paper's, untrained": PAPER_SHAPE,
    "12 layers": Shape([[64] * 4, [128] * 4, [256] * 4]),
    "width 48": Shape([[48, 48]] * 3),
    "width 100": Shape([[100, 100]] * 3),
    "28x28 grayscale": replace(PAPER_SHAPE, image_size=28, channel_count=1),
    "dropout 0.2": replace(PAPER_SHAPE, dropout_rate=0.2),
    "batch 4": replace(PAPER_SHAPE, batch_size=4),
}


def get_required_speedup(workload: str) -> float:
    has_amx = "amx_bf16" in CPU_FLAGS and "MCCTL_MAX_ISA" not in os.environ
    return (4 if has_amx else 3) if workload == "centres-tuned" else 2.5


def list_paper_workloads(data_directory: Path) -> list[tuple[str, str, int, str, str]]:
    """Returns each workload's name, sweep file, item count, and default and tuned baseline workloads."""
    weights_path = data_directory / "reference/weights.safetensors"
    trained_settings = (
        format_data_table(data_directory, "folds = 1") + f"model.weights = {quote_path(weights_path)}\n"
    )
    variability_toml = trained_settings + "variability = { test_dropout = [0.5, 0.2], contrast = [1, 0.5] }\n"
    training_toml = (
        format_data_table(data_directory, "folds = 1") + "train.epochs = 1\ntrain.augment = true\n"
    )
    concurrent_toml = training_toml + "grid.seed = [0, 1]\n"
    return [
        ("variability", variability_toml, 4 * 100 * 1000, "sample-usual", "centres-tuned"),
        (
            "shuffle test",
            trained_settings + "shuffle.images = 200\n",
            200 * 1000,
            "sample-usual",
            "logits-tuned",
        ),
        ("training two networks", concurrent_toml, 2 * 50_000, "train-usual", "train-tuned"),
        ("training one network", training_toml, 50_000, "train-usual", "train-tuned"),
    ]


def bench_paper(shared_directory: Path, baseline_options: tuple[str, ...] = ()) -> Iterator[Check]:
    for name, sweep_toml, item_count, default_workload, tuned_workload in list_paper_workloads(
        shared_directory / "data"
    ):
        baseline_rates = measure_baseline(
            sys.executable,
            shared_directory / "peer",
            "cpu",
            [*baseline_options, default_workload, tuned_workload],
        )
        with open_workspace(BINARY_DIRECTORY) as workspace:
            report = workspace.run_sweep(format_cluster_table() + sweep_toml)
            peak_megabytes = {binary: workspace.read_peak_megabytes(binary) for binary in MAX_MEGABYTES}
        rate = item_count / report.seconds
        speedups_text = ", ".join(
            f"{rate / baseline_rate:.2f}x {workload} ({baseline_rate})"
            for workload, baseline_rate in baseline_rates.items()
        )
        passed = rate >= get_required_speedup(tuned_workload) * baseline_rates[tuned_workload]
        yield Check(name, passed, f"{rate:,.0f} per second, {speedups_text}, on {report.format_devices()}")
        for binary, megabytes in peak_megabytes.items():
            yield Check(f"  memory of {binary}", megabytes < MAX_MEGABYTES[binary], f"{megabytes:.0f} MB")


def bench_avx2(shared_directory: Path) -> Iterator[Check]:
    if "avx512f" not in CPU_FLAGS:
        yield Check("capped at AVX2", None, "skipped: this CPU has no AVX-512")
        return
    yield Check("capped at AVX2", None, "mcctl and the baseline")
    os.environ["MCCTL_MAX_ISA"] = "avx2"
    yield from bench_paper(shared_directory, ("--avx2",))
    del os.environ["MCCTL_MAX_ISA"]


def write_synthetic_images(root: Path, shape: Shape) -> None:
    rng, size = random.Random(0), (shape.image_size, shape.image_size)
    for split, image_count in SYNTHETIC_IMAGE_COUNTS.items():
        for index in range(image_count):
            directory = root / split / str(index % 10)
            directory.mkdir(parents=True, exist_ok=True)
            pixels = rng.randbytes(shape.image_size**2 * shape.channel_count)
            Image.frombytes("RGB" if shape.channel_count == 3 else "L", size, pixels).save(
                directory / f"{index}.png"
            )


def format_sized_sweep(workload: str, item_count: float) -> tuple[str, int]:
    """Returns a sweep file with about `item_count` trials or images, and the exact count."""
    if workload == "train-tuned":
        epoch_count = max(1, round(item_count / SYNTHETIC_IMAGE_COUNTS["train"]))
        sweep_toml = f"train = {{ epochs = {epoch_count}, augment = true }}"
        return sweep_toml, epoch_count * SYNTHETIC_IMAGE_COUNTS["train"]
    image_count = min(round(item_count / 1000), SYNTHETIC_IMAGE_COUNTS["test"])
    key = "variability.stimuli" if workload == "centres-tuned" else "shuffle.images"
    return f"train.epochs = 0\n{key} = {image_count}", 1000 * image_count


def bench_shapes(shared_directory: Path) -> Iterator[Check]:
    for name, shape in SHAPES.items():
        settings_toml = f"""data = {{ source = 'images', folds = 1 }}
            model = {{ channels = {shape.groups}, dropout = {shape.dropout_rate} }}
            train.batch_size = {shape.batch_size}
            {format_cluster_table()}"""
        sampling_workloads = (
            ["centres-tuned", "logits-tuned"] if shape.batch_size == PAPER_SHAPE.batch_size else []
        )
        with open_workspace(BINARY_DIRECTORY) as workspace:
            write_synthetic_images(workspace.directory / "images", shape)
            for workload in [*sampling_workloads, "train-tuned"]:
                command = [sys.executable, "-B", str(Path(__file__).with_name("shapes.py")), workload]
                command += [json.dumps(astuple(shape)), "--peer", str(shared_directory / "peer")]
                baseline_rate = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
                sweep_toml, item_count = format_sized_sweep(workload, baseline_rate * BASELINE_SECONDS)
                rate = item_count / workspace.run_sweep(settings_toml + sweep_toml).seconds
                passed = rate >= MIN_UNTUNED_FRACTION * get_required_speedup(workload) * baseline_rate
                yield Check(
                    name,
                    passed,
                    f"{rate:,.0f} per second, {rate / baseline_rate:.2f}x {workload} ({baseline_rate:.0f})",
                )


CHECK_GROUPS: dict[str, Callable[[Path], Iterator[Check]]] = {
    "paper": bench_paper,
    "avx2": bench_avx2,
    "shapes": bench_shapes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=list(CHECK_GROUPS), default=list(CHECK_GROUPS))
    args = parser.parse_args()
    sys.exit(not print_checks(chain.from_iterable(CHECK_GROUPS[group](args.shared) for group in args.only)))


if __name__ == "__main__":
    main()
