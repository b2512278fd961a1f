"""Compares `mcctl analyze` with the oracle, NumPy, SciPy and scikit-learn.

`verify` checks agreement and `bench` speed. Each exits with 1 if a target is missed.
"""

import argparse
import importlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat  # type: ignore[import-untyped]
from scipy.linalg import subspace_angles  # type: ignore[import-untyped]
from sklearn.decomposition import PCA, FactorAnalysis  # type: ignore[import-untyped]
from sklearn.model_selection import KFold, cross_val_score  # type: ignore[import-untyped]

from harness import Check, Workspace, format_cluster_table, open_workspace, print_checks, quote_path

Array = NDArray[Any]
BINARY_DIRECTORY = Path(__file__).parents[2] / "target/release"
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
TOLERANCE = 1e-6
MIN_SPEEDUP = 5
SHARE_KEYS = ["top_mode_share", "top_mode_share_cov"]


def generate_counts(stimulus_count: int, trial_count: int, neuron_count: int, seed: int = 0) -> Array:
    """Returns synthetic Poisson counts with five dimensions of tuning and three of shared gain."""
    rng = np.random.default_rng(seed)
    tuning = rng.normal(size=(stimulus_count, 5)) @ rng.normal(size=(5, neuron_count))
    gains = rng.normal(0.1, 0.1, (3, neuron_count))
    rates = np.exp(rng.normal(1.2, 0.5, neuron_count) + tuning / 5)
    counts = [rng.poisson(rate * np.exp(rng.normal(size=(trial_count, 3)) @ gains)) for rate in rates]
    return np.stack([matrix.astype(np.uint16) for matrix in counts])


def run_analyze(workspace: Workspace, source: Array | Path, *flags: str) -> Any:
    if not isinstance(source, Path):
        np.save(workspace.directory / "counts.npy", source)
        source = workspace.directory / "counts.npy"
    return json.loads(workspace.run_mcctl("analyze", str(source), "--json", *flags))


def check_agreement(name: str, actual: Any, expected: dict[str, Any], tolerance: float = TOLERANCE) -> Check:
    differences = [abs(actual[key] - value) for key, value in expected.items() if value is not None]
    are_nulls_equal = all((actual[key] is None) == (value is None) for key, value in expected.items())
    values_text = ", ".join(f"{key} {actual[key]:.4f}" for key in expected if actual[key] is not None)
    return Check(
        name,
        are_nulls_equal and max(differences) <= tolerance,
        f"{values_text}; max difference {max(differences):.1e}",
    )


def compute_basic_statistics(oracle: Any, counts: Array) -> dict[str, Any]:
    responses = counts.astype(np.float64)
    statistics = oracle.summary(responses) | dict(
        zip(SHARE_KEYS, oracle.top_mode_shares(responses), strict=True)
    )
    return dict(statistics) | ({"fano": None} if responses.min() < 0 else {})


def compute_residuals(counts: Array) -> Array:
    return np.concatenate(counts - counts.mean(1, keepdims=True))


def compute_percent_shared(counts: Array, factor_count: int, **settings: Any) -> float:
    model = FactorAnalysis(factor_count, **settings).fit(compute_residuals(counts))
    shared_variance = (model.components_**2).sum(0)
    return float(100 * np.mean(shared_variance / (shared_variance + model.noise_variance_)))


def compute_fisher_information(first_counts: Array, second_counts: Array, step: float) -> float:
    trial_count, neuron_count = first_counts.shape
    slope = (second_counts.mean(0) - first_counts.mean(0)) / step
    naive_estimate = slope @ np.linalg.solve((np.cov(first_counts.T) + np.cov(second_counts.T)) / 2, slope)
    return float(
        naive_estimate * (2 * trial_count - neuron_count - 3) / (2 * trial_count - 2)
        - 2 * neuron_count / (trial_count * step**2)
    )


def compute_signal_overlap(counts: Array) -> float:
    stimulus_count, trial_count, _ = counts.shape
    noise_covariance = (
        compute_residuals(counts).T @ compute_residuals(counts) / (stimulus_count * (trial_count - 1))
    )
    scale = np.outer(*[np.diag(noise_covariance) ** -0.5] * 2)
    signal_covariance = np.cov(counts.mean(1).T) - noise_covariance / trial_count
    subspaces = [
        np.linalg.eigh(matrix * scale)[1][:, -5:] for matrix in (noise_covariance, signal_covariance)
    ]
    return float(np.mean(np.cos(subspace_angles(*subspaces)) ** 2))


def run_verification(workspace: Workspace, shared_directory: Path, oracle: Any) -> Iterator[Check]:
    recordings_directory = shared_directory / "data/recordings"
    for path in sorted(recordings_directory.glob("*.npy")):
        yield check_agreement(
            path.name, run_analyze(workspace, path), compute_basic_statistics(oracle, np.load(path))
        )
    path = recordings_directory / "semedo_v1v2_residuals.mat"
    for name in ["X", "Y_V1", "Y_V2"]:
        expected = compute_basic_statistics(oracle, loadmat(path)[name][None])
        yield check_agreement(
            f"{path.name} {name}", run_analyze(workspace, path, "--variable", name), expected
        )
    for shape in [(8, 200, 40), (3, 60, 20), (2, 700, 300)]:
        counts = generate_counts(*shape)
        yield check_agreement(
            f"synthetic {shape}",
            run_analyze(workspace, counts, "--basic"),
            compute_basic_statistics(oracle, counts),
        )

    counts = generate_counts(8, 200, 40)
    actual = run_analyze(workspace, counts, "--step", "22.5")
    information_per_step = [
        compute_fisher_information(counts[index], counts[index + 1], 22.5) for index in range(len(counts) - 1)
    ]
    expected = {
        "fisher_information": np.mean(information_per_step),
        "signal_overlap": compute_signal_overlap(counts),
    }
    yield check_agreement("information and geometry", actual, expected)
    percent_shared = compute_percent_shared(
        counts, actual["factors"], svd_method="lapack", tol=1e-6, max_iter=100_000
    )
    yield check_agreement("against FactorAnalysis", actual, {"percent_shared_variance": percent_shared}, 0.01)

    sweep_toml = f"data = {{ source = {quote_path(FASHION_MNIST_DIRECTORY)}, folds = 1 }}\n"
    sweep_toml += "train = { epochs = 1, learning_rate = 1e-3 }\n"
    model_toml = "model.channels = [[16, 16], [32, 32]]\nvariability = { stimuli = 10, trials = 200 }\n"
    report = workspace.run_sweep(sweep_toml + model_toml + format_cluster_table())
    accuracy = report.get_column("training", "test_accuracy")[0]
    yield Check(
        "Fashion-MNIST, one epoch", accuracy > 0.7, f"accuracy {accuracy:.3f}, in {report.seconds:.0f} s"
    )
    for file_format in ["npy", "mat"]:
        workspace.run_mcctl("export", "sweep", "--trials", "--format", file_format, "--out", file_format)
    variables, npy_paths = (
        loadmat(workspace.directory / "mat/trials.mat"),
        sorted((workspace.directory / "npy").glob("*.npy")),
    )
    are_equal = [
        np.array_equal(np.load(path).squeeze(), variables[path.stem].squeeze()) for path in npy_paths
    ]
    yield Check(
        "trials.mat in SciPy",
        len(are_equal) == 5 and all(are_equal),
        f"{sum(are_equal)} arrays equal the .npy files",
    )


def compute_extended_statistics(counts: Array, factor_count: int) -> None:
    """Computes a subset of `analyze`'s extended statistics: no bootstrap, and only two factor counts."""
    for candidate_count in (factor_count, factor_count + 1):
        cross_val_score(
            FactorAnalysis(candidate_count),
            compute_residuals(counts),
            cv=KFold(5, shuffle=True, random_state=0),
        )
    compute_percent_shared(counts, factor_count)
    subspaces = [
        PCA(5).fit((matrix - matrix.mean(0)) / np.maximum(matrix.std(0), 1e-9)).components_.T
        for matrix in counts
    ]
    for lag in range(1, 11):
        for first_subspace, second_subspace in zip(subspaces, subspaces[lag:], strict=False):
            subspace_angles(first_subspace, second_subspace)
    compute_signal_overlap(counts)


def measure_seconds(operation: Callable[[], object], repeat_count: int = 1) -> float:
    def time_once() -> float:
        start_time = time.perf_counter()
        operation()
        return time.perf_counter() - start_time

    return min(time_once() for _ in range(repeat_count))


def run_benchmarks(workspace: Workspace, _: Path, oracle: Any) -> Iterator[Check]:
    typical_path, large_path = workspace.directory / "typical.npy", workspace.directory / "large.npy"
    np.save(typical_path, generate_counts(100, 200, 1000))
    np.save(large_path, generate_counts(100, 2000, 1000))

    def time_analyze(path: Path, *flags: str) -> float:
        return measure_seconds(lambda: run_analyze(workspace, path, *flags), 3 if path == typical_path else 1)

    factor_count = run_analyze(workspace, typical_path)["factors"]
    baseline_seconds = measure_seconds(lambda: compute_basic_statistics(oracle, np.load(typical_path)), 3)
    for name, flags, is_extended in [("basic statistics", ["--basic"], False), ("all statistics", [], True)]:
        baseline_seconds += (
            measure_seconds(
                lambda: compute_extended_statistics(np.load(typical_path).astype(np.float64), factor_count)
            )
            if is_extended
            else 0
        )
        elapsed = time_analyze(typical_path, *flags)
        yield Check(
            name,
            baseline_seconds / elapsed >= MIN_SPEEDUP,
            f"{elapsed:.2f} s against {baseline_seconds:.1f} s, {baseline_seconds / elapsed:.1f}x",
        )
    # With more trials than neurons, each stimulus gets a factor fit, so limit both sizes to 100 neurons.
    typical_seconds, large_seconds = (
        time_analyze(path, "--factor-neurons", "100") for path in (typical_path, large_path)
    )
    yield Check(
        "ten times the trials",
        large_seconds / typical_seconds <= 10,
        f"{large_seconds:.1f} s against {typical_seconds:.2f} s, {large_seconds / typical_seconds:.1f}x",
    )
    yield Check("ten times the trials, with fits of 1,000 neurons", None, f"{time_analyze(large_path):.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["verify", "bench"])
    parser.add_argument("--shared", type=Path, required=True)
    parser.add_argument("--binary-directory", type=Path, default=BINARY_DIRECTORY)
    args = parser.parse_args()
    sys.path.insert(0, str(args.shared / "peer"))
    oracle = importlib.import_module("statistics_oracle")
    with open_workspace(args.binary_directory) as workspace:
        checks = (run_verification if args.command == "verify" else run_benchmarks)(
            workspace, args.shared.resolve(), oracle
        )
        sys.exit(0 if print_checks(checks) else 1)


if __name__ == "__main__":
    main()
