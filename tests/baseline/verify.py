"""Checks mcctl on CIFAR-10 images against the PyTorch baseline's reference values."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from harness import (
    Check,
    Workspace,
    check_close,
    format_cluster_table,
    open_workspace,
    print_checks,
    quote_path,
)

BINARY_DIRECTORY = Path(__file__).parents[2] / "target/release"
# By statistic: the absolute and the relative tolerance.
TOLERANCES = {
    "fano": (0, 0.05),
    "noise_corr": (0.001, 0.05),
    "signal_corr": (0.004, 0),
    "pooled_corr": (0.004, 0),
    "spontaneous_corr": (0.005, 0.1),
    "top_mode_share": (0.04, 0),
    "top_mode_share_cov": (0.04, 0),
}
EXPECTED_ACCURACIES = [
    ("accuracy", "deterministic", 0.574),
    ("accuracy", "averaged", 0.667),
    ("shuffle", "intact", 0.639),
    ("shuffle", "shuffled", 0.652),
    ("shuffle", "shuffled_after_pool", 0.651),
]
# By epoch: the loss and the test accuracy.
EXPECTED_LEARNING_CURVE = {
    1: (2.22, 0.367),
    2: (1.72, 0.430),
    3: (1.57, 0.471),
    6: (1.31, 0.564),
    10: (1.08, 0.636),
}


def format_data_table(data_directory: Path, keys: str) -> str:
    return f"data = {{ source = {quote_path(data_directory / 'cifar10-jpeg.tar.xz')}, {keys} }}\n"


def format_reference_sweep(data_directory: Path, trial_count: int, test_image_count: int) -> str:
    return f"""{format_data_table(data_directory, "folds = 1")}
        model.weights = {quote_path(data_directory / "reference/weights.safetensors")}
        variability = {{ stimuli = {quote_path(data_directory / "reference/stimuli")}, trials = {trial_count} }}
        accuracy = {{ images = {test_image_count}, trials = 10 }}
        shuffle = {{ images = {test_image_count}, trials = 10 }}
    """


def check_reference_values(
    workspace: Workspace, data_directory: Path, precision: str, device: str = "cpu"
) -> Iterator[Check]:
    report = workspace.run_sweep(
        format_reference_sweep(data_directory, 1000, 10_000) + format_cluster_table(device, precision)
    )
    expected = json.loads((data_directory / "reference/expected.json").read_text())
    for row in report.tables["variability"]:
        for name, (absolute_tolerance, relative_tolerance) in TOLERANCES.items():
            expected_value = expected[row["layer"]][name]
            tolerance = absolute_tolerance + relative_tolerance * expected_value
            yield check_close(
                f"{precision} layer {row['layer']} {name}", float(row[name]), expected_value, tolerance
            )
    for table, name, expected_value in EXPECTED_ACCURACIES:
        yield check_close(f"{precision} {name}", report.get_column(table, name)[0], expected_value, 0.006)


def check_f32(workspace: Workspace, data_directory: Path) -> Iterator[Check]:
    return check_reference_values(workspace, data_directory, "f32")


def check_auto_precision(workspace: Workspace, data_directory: Path) -> Iterator[Check]:
    return check_reference_values(workspace, data_directory, "auto")


def check_bf16(workspace: Workspace, data_directory: Path) -> Iterator[Check]:
    if "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        yield from check_reference_values(workspace, data_directory, "bf16")
        return
    yield Check("bf16", None, "this CPU emulates bf16, so only a few trials are compared with f32's")
    f32_report, bf16_report = (
        workspace.run_sweep(
            format_reference_sweep(data_directory, 50, 50) + format_cluster_table(precision=precision)
        )
        for precision in ["f32", "bf16"]
    )
    for name, (absolute_tolerance, relative_tolerance) in list(TOLERANCES.items())[:5]:
        value_pairs = zip(
            bf16_report.get_column("variability", name),
            f32_report.get_column("variability", name),
            strict=True,
        )
        for layer, (actual, expected_value) in enumerate(value_pairs, start=2):
            yield check_close(
                f"bf16 layer {layer} {name}",
                actual,
                expected_value,
                absolute_tolerance + relative_tolerance * abs(expected_value),
            )
    yield check_close(
        "bf16 intact",
        bf16_report.get_column("shuffle", "intact")[0],
        f32_report.get_column("shuffle", "intact")[0],
        0.02,
    )


def check_gpu(workspace: Workspace, data_directory: Path) -> Iterator[Check]:
    for precision in ["f32", "bf16"]:
        yield from check_reference_values(workspace, data_directory, precision, "cuda")


def check_grid(workspace: Workspace, data_directory: Path) -> Iterator[Check]:
    report = workspace.run_sweep(f"""{format_data_table(data_directory, "limit = 600")}{format_cluster_table()}
        train.epochs = 2
        grid.train.l2 = [1e-5, 1e-3]
        variability = {{ stimuli = 4, trials = 150 }}
        shuffle = {{ images = 20, trials = 10 }}
    """)
    row_counts = [len(report.tables[name]) for name in ["training", "variability", "shuffle"]]
    is_complete = report.summary["complete"] and row_counts == [24, 60, 12]
    yield Check("six folds by two L2 values", is_complete, f"{row_counts} rows in {report.seconds:.0f} s")


def check_learning_curve(workspace: Workspace, data_directory: Path) -> Iterator[Check]:
    report = workspace.run_sweep(
        format_data_table(data_directory, "folds = 1")
        + format_cluster_table("auto")
        + "train = { epochs = 10, augment = true }"
    )
    for epoch, (loss, accuracy) in EXPECTED_LEARNING_CURVE.items():
        row = report.tables["training"][epoch - 1]
        yield check_close(f"epoch {row['epoch']} loss", float(row["loss"]), loss, 0.04)
        yield check_close(f"epoch {row['epoch']} test accuracy", float(row["test_accuracy"]), accuracy, 0.03)


def check_pytorch_export(workspace: Workspace, data_directory: Path) -> Iterator[Check]:
    """Runs the manual's code on an export, and on the blank stimulus at contrast 0."""
    workspace.run_sweep(f"""{format_data_table(data_directory, "limit = 300")}{format_cluster_table(precision="f32")}
        model.channels = [[8], [8, 16]]
        train = {{ epochs = 1, learning_rate = 0.01 }}
        variability = {{ stimuli = 1, trials = 2, test_dropout = 0, contrast = 0 }}
    """)
    workspace.run_mcctl("export", "sweep", "--out", "exported", "--trials")
    manual_code = (
        (BINARY_DIRECTORY.parents[1] / "docs/pytorch.md").read_text().split("```python")[1].split("```")[0]
    )
    comparison_code = """
network.rates = [0, 0, 0]
centers = network(torch.zeros(1, 3, 32, 32))[1]
print(float((centers[2][0] - torch.from_numpy(np.load("exported/layer_3.npy"))[0, 0]).norm() / centers[2].norm()))
"""
    command = [sys.executable, "-W", "ignore", "-c", manual_code + comparison_code]
    difference = float(
        subprocess.run(command, cwd=workspace.directory, check=True, stdout=subprocess.PIPE).stdout
    )
    yield Check(
        "PyTorch computes the exported responses", difference < 1e-5, f"relative difference {difference:.1e}"
    )


CHECK_GROUPS: dict[str, Callable[[Workspace, Path], Iterator[Check]]] = {
    "pytorch": check_pytorch_export,
    "grid": check_grid,
    "fastest": check_auto_precision,
    "f32": check_f32,
    "bf16": check_bf16,
    "curve": check_learning_curve,
    "gpu": check_gpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, required=True)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(CHECK_GROUPS),
        default=list(CHECK_GROUPS)[:-1],
        help="default: all but gpu",
    )
    parser.add_argument(
        "--binary-directory",
        type=Path,
        default=BINARY_DIRECTORY,
        help="the directory of mcctl and mcctl-worker",
    )
    parser.add_argument("--home", type=Path, help="an MCCTL_HOME in which results are kept and reused")
    args = parser.parse_args()
    with open_workspace(args.binary_directory, args.home) as workspace:
        sys.exit(
            not print_checks(
                chain.from_iterable(
                    CHECK_GROUPS[group](workspace, args.shared / "data") for group in args.only
                )
            )
        )


if __name__ == "__main__":
    main()
