"""Compares the factor analysis and the decoders of `crates/stats` and `crates/decoding` with their baselines.

`verify` checks agreement and `bench` speed and memory. Each exits with 1 if a target is missed.
"""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat  # type: ignore[import-untyped]
from sklearn.calibration import CalibratedClassifierCV  # type: ignore[import-untyped]
from sklearn.decomposition import FactorAnalysis  # type: ignore[import-untyped]
from sklearn.frozen import FrozenEstimator  # type: ignore[import-untyped]
from sklearn.preprocessing import StandardScaler  # type: ignore[import-untyped]
from sklearn.svm import LinearSVC  # type: ignore[import-untyped]
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from harness import Check, print_checks

Array = NDArray[Any]
SHARE_TOLERANCE = 0.001
OBJECTIVE_TOLERANCE = 1e-4
ACCURACY_TOLERANCE = 0.002
D_PRIME_TOLERANCE = 0.01
MIN_SPEEDUP = 10
MEMORY_LIMIT_GB = 4
# mcctl's fit is single-threaded. scikit-learn's default SVD is approximate, so its likelihood is lower.
FACTOR_BASELINES = [  # name, threads, SVD, whether MIN_SPEEDUP applies
    ("defaults", None, "randomized", True),
    ("exact SVD on one thread", 1, "lapack", True),
    ("defaults on one thread", 1, "randomized", False),
]


@dataclass
class NumericsBinary:
    """The built `crates/decoding/examples/numerics.rs`."""

    path: Path

    def run(self, command: str, *arrays: Array, thread_count: int | None = None) -> Any:
        environment = os.environ | ({"RAYON_NUM_THREADS": str(thread_count)} if thread_count else {})
        with tempfile.TemporaryDirectory() as directory:
            array_paths = [Path(directory, str(index)) for index in range(len(arrays))]
            for array_path, array in zip(array_paths, arrays, strict=True):
                shape = np.array((1,) * (3 - array.ndim) + array.shape, "<u8")
                array_path.write_bytes(shape.tobytes() + array.astype("<f4").tobytes())
            arguments = [str(self.path.resolve()), command, *map(str, array_paths)]
            return json.loads(subprocess.check_output(arguments, env=environment))


@dataclass
class LabeledResponses:
    responses: Array  # [image, trial, neuron]
    labels: Array

    def __getitem__(self, index: slice | Array) -> "LabeledResponses":
        return LabeledResponses(self.responses[index], self.labels[index])

    def get_rows(self) -> Array:
        return self.responses.reshape(-1, self.responses.shape[2]).astype(np.float64)

    def get_row_labels(self) -> Array:
        return np.repeat(self.labels, self.responses.shape[1])


def generate_relu_trials(
    seed: int, stimulus_count: int, shared_strength: float, mode_count: int, neuron_count: int = 100
) -> Array:
    """Returns 1,000 trials of ReLU neurons with `mode_count` shared input modes of decreasing strength."""
    rng = np.random.default_rng(seed)
    strengths = shared_strength / np.arange(1, mode_count + 1)[:, None] ** 0.5
    loadings = rng.normal(size=(stimulus_count, mode_count, neuron_count)) * strengths
    preactivations = rng.normal(size=(stimulus_count, 1000, mode_count)) @ loadings + rng.normal(
        size=(stimulus_count, 1000, neuron_count)
    )
    preactivations += rng.normal(0.2, 0.5, (stimulus_count, 1, neuron_count))
    return (np.maximum(preactivations, 0) * rng.lognormal(0, 0.5, neuron_count)).astype(np.float32)


def generate_labeled_images(
    seed: int,
    image_count: int,
    trial_count: int,
    neuron_count: int,
    class_count: int = 10,
    signal_strength: float = 0.6,
    sparsity: float = 0,
) -> LabeledResponses:
    """Simulates ReLU neurons tuned to 24 latents, which vary between classes, images and trials."""
    rng = np.random.default_rng(seed)
    labels = np.arange(image_count) % class_count
    latents = signal_strength * rng.normal(size=(class_count, 1, 24))[labels] + rng.normal(
        size=(image_count, 1, 24)
    )
    latents = latents + 0.5 * rng.normal(size=(image_count, trial_count, 24))
    preactivations = latents @ rng.normal(0, 0.2, (24, neuron_count)) + rng.normal(
        size=(image_count, trial_count, neuron_count)
    )
    preactivations += (
        rng.normal(0, 0.3, (image_count, 1, neuron_count)) - 0.5 - sparsity * rng.uniform(size=neuron_count)
    )
    return LabeledResponses(np.maximum(preactivations, 0).astype(np.float32), labels)


def generate_factor_cases(shared_directory: Path) -> Iterator[tuple[str, Array]]:
    recordings_directory = shared_directory / "data/recordings"
    yield "V1 counts", np.load(recordings_directory / "semedo_v1_counts.npy")
    yield "IT counts (too few neurons)", np.load(recordings_directory / "zhang_desimone_it_counts.npy")
    residuals = loadmat(recordings_directory / "semedo_v1v2_residuals.mat")
    for name in ("X", "Y_V1", "Y_V2"):
        yield f"residuals {name}", residuals[name][None]
    yield "strongly correlated ReLU", generate_relu_trials(1, 10, shared_strength=0.7, mode_count=40)
    yield "weakly correlated ReLU", generate_relu_trials(2, 10, shared_strength=0.15, mode_count=40)
    yield (
        "three modes in 20 neurons",
        generate_relu_trials(3, 10, shared_strength=0.7, mode_count=3, neuron_count=20),
    )
    near_duplicates = generate_relu_trials(4, 3, shared_strength=0.5, mode_count=20, neuron_count=40)
    near_duplicates[..., 0] = near_duplicates[..., 1] + 0.01 * near_duplicates[:, ::-1, 2]
    yield "two nearly equal neurons", near_duplicates


def verify_shares(numerics: NumericsBinary, oracle: Any, name: str, responses: Array) -> Iterator[Check]:
    intact = responses.astype(np.float32)
    shuffled = np.random.default_rng(0).permuted(intact, axis=1)
    results = numerics.run("modes", intact, shuffled)
    for condition, condition_responses in ("intact", intact), ("shuffled", shuffled):
        actual = np.array(results[condition], float).T
        baseline = np.array(
            [oracle.top_mode_shares(trials[None].astype(np.float64)) for trials in condition_responses], float
        )
        difference = np.nan_to_num(np.abs(actual - baseline)).max()
        passed = np.array_equal(np.isnan(actual), np.isnan(baseline)) and difference <= SHARE_TOLERANCE
        fit_count = np.isfinite(actual[:, 0]).sum()
        yield Check(
            f"shares, {name}, {condition}", passed, f"max difference {difference:.1e} in {fit_count} fits"
        )


def compute_svm_objectives(weights: Array, rows: Array, labels: Array) -> Array:
    """Returns each class's objective. The last element of `weights[class]` is the intercept."""
    signs = np.where(labels[:, None] == np.unique(labels), 1, -1)
    hinge_losses = np.maximum(0, 1 - signs * (rows @ weights[:, :-1].T + weights[:, -1]))
    return np.asarray((weights**2).sum(1) / 2 + (hinge_losses**2).sum(0))


def compare_svms(
    numerics: NumericsBinary, name: str, train: LabeledResponses, test: LabeledResponses, is_timed: bool
) -> Iterator[Check]:
    result = numerics.run("svm", train.responses, train.labels, thread_count=1)
    scaler = StandardScaler()
    rows, labels = scaler.fit_transform(train.get_rows()), train.get_row_labels()
    start_time = time.perf_counter()
    baseline_model = LinearSVC(dual=False).fit(rows, labels)
    baseline_seconds = time.perf_counter() - start_time
    actual, baseline = (
        np.array(result["weights"]),
        np.column_stack([baseline_model.coef_, baseline_model.intercept_]),
    )
    if len(baseline) == 1:
        baseline = np.vstack([-baseline, baseline])

    relative_excess = (
        compute_svm_objectives(actual, rows, labels) / compute_svm_objectives(baseline, rows, labels) - 1
    ).max()
    passed = result["converged"] and relative_excess <= OBJECTIVE_TOLERANCE
    yield Check(f"SVM objective, {name}", passed, f"worst class {relative_excess:+.1e} of LinearSVC's")
    test_rows = scaler.transform(test.get_rows())
    predictions = [
        (test_rows @ weights[:, :-1].T + weights[:, -1]).argmax(1) for weights in (actual, baseline)
    ]
    actual_accuracy, baseline_accuracy = (
        np.mean(predicted == test.get_row_labels()) for predicted in predictions
    )
    yield Check(
        f"SVM accuracy, {name}",
        abs(actual_accuracy - baseline_accuracy) <= ACCURACY_TOLERANCE,
        f"{actual_accuracy:.4f} against {baseline_accuracy:.4f}",
    )
    if is_timed:
        yield check_speedup(f"SVM speed, {name}, one thread each", result["seconds"], baseline_seconds)


def run_baseline_decoder(train: LabeledResponses, test: LabeledResponses) -> tuple[float, float]:
    """Returns accuracy and d'. Every tenth image of each class, from index 1, is held out for calibration."""
    indices_within_class = np.array(
        [(train.labels[:index] == label).sum() for index, label in enumerate(train.labels)]
    )
    fit_images, held_out_images = train[indices_within_class % 10 != 1], train[indices_within_class % 10 == 1]
    scaler = StandardScaler()
    svm = LinearSVC(dual=False).fit(scaler.fit_transform(fit_images.get_rows()), fit_images.get_row_labels())
    calibrated_svm = CalibratedClassifierCV(FrozenEstimator(svm), method="sigmoid")
    calibrated_svm.fit(scaler.transform(held_out_images.get_rows()), held_out_images.get_row_labels())
    rows, labels = scaler.transform(test.get_rows()), test.get_row_labels()
    scores, d_primes = svm.decision_function(rows), []
    for label, sigmoid in enumerate(calibrated_svm.calibrated_classifiers_[0].calibrators):
        probabilities = sigmoid.predict(scores[:, label])
        in_class, out_of_class = probabilities[labels == label], probabilities[labels != label]
        pooled_std = np.sqrt((in_class.var(ddof=1) + out_of_class.var(ddof=1)) / 2)
        d_primes.append(abs(in_class.mean() - out_of_class.mean()) / pooled_std)
    return float(svm.score(rows, labels)), float(np.mean(d_primes))


def verify_decoders(numerics: NumericsBinary) -> Iterator[Check]:
    images = generate_labeled_images(10, 600, 40, 30)
    permutations = np.random.default_rng(0).random(images.responses.shape[1:]).argsort(0)
    shuffled = LabeledResponses(np.take_along_axis(images.responses, permutations[None], 1), images.labels)
    train, test = images[:300], images[300:]
    for actual in numerics.run(
        "decoders", train.responses, train.labels, test.responses, test.labels, permutations
    ):
        name, source = ("shuffled", shuffled) if actual["shuffled"] else ("intact", images)
        accuracy, d_prime = run_baseline_decoder(source[:300], source[300:])
        passed = abs(actual["accuracy"] - accuracy) <= ACCURACY_TOLERANCE
        yield Check(f"decoder accuracy, {name}", passed, f"{actual['accuracy']:.4f} against {accuracy:.4f}")
        passed = abs(actual["d_prime"] - d_prime) <= D_PRIME_TOLERANCE
        yield Check(f"decoder d', {name}", passed, f"{actual['d_prime']:.4f} against {d_prime:.4f}")


def run_verification(numerics: NumericsBinary, shared_directory: Path) -> Iterator[Check]:
    sys.dont_write_bytecode = True
    sys.path.append(str(shared_directory / "peer"))
    oracle = importlib.import_module("statistics_oracle")
    with threadpool_limits(1):
        for name, responses in generate_factor_cases(shared_directory):
            yield from verify_shares(numerics, oracle, name, responses)
    cases = {
        "overlapping classes": generate_labeled_images(5, 600, 100, 50),
        "two classes": generate_labeled_images(6, 400, 40, 30, class_count=2),
        "nearly silent neurons": generate_labeled_images(7, 600, 50, 60, sparsity=7),
        "separable classes": generate_labeled_images(8, 200, 50, 100, signal_strength=2),
        "fewer rows than neurons": generate_labeled_images(9, 2000, 1, 120),
    }
    for name, images in cases.items():
        split_index = 60 if images.responses.shape[1] == 1 else len(images.labels) // 2
        yield from compare_svms(numerics, name, images[:split_index], images[split_index:], is_timed=False)
    yield from verify_decoders(numerics)


def check_speedup(name: str, actual_seconds: float, baseline_seconds: float) -> Check:
    speedup = baseline_seconds / actual_seconds
    measured = f"{speedup:.1f}x: {1e3 * actual_seconds:,.1f} ms against {1e3 * baseline_seconds:,.1f} ms"
    return Check(name, baseline_seconds >= MIN_SPEEDUP * actual_seconds, measured)


def fit_baseline_factors(trials: Array, thread_count: int | None, svd_method: str) -> tuple[float, float]:
    """Returns the fit time in seconds, and the mean log-likelihood of a standardized trial."""
    standardized = StandardScaler().fit_transform(trials.astype(np.float64))
    with threadpool_limits(thread_count):
        start_time = time.perf_counter()
        baseline_model = FactorAnalysis(8, svd_method=svd_method).fit(standardized)
        return time.perf_counter() - start_time, baseline_model.score(standardized)


def bench_factors(numerics: NumericsBinary, name: str, responses: Array) -> Iterator[Check]:
    fits = numerics.run("factor", responses)
    actual = np.array([(fit["seconds"], fit["log_likelihood"]) for fit in fits])
    for baseline_name, thread_count, svd_method, is_target in FACTOR_BASELINES:
        baseline = np.array([fit_baseline_factors(trials, thread_count, svd_method) for trials in responses])
        speed_check = check_speedup(
            f"factor fit, {name}, {baseline_name}", actual[:, 0].mean(), baseline[:, 0].mean()
        )
        likelihood_gains = actual[:, 1] - baseline[:, 1]
        measured = (
            f"{speed_check.measured}; "
            f"log-likelihood {likelihood_gains.min():+.0e} to {likelihood_gains.max():+.0e} per trial"
        )
        yield Check(
            speed_check.name,
            (speed_check.passed and likelihood_gains.min() >= -1e-9) if is_target else None,
            measured,
        )


def bench_paper_size(numerics: NumericsBinary) -> Check:
    benchmark_output = numerics.run("paper-size")
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    step_times = ", ".join(
        f"{step} {benchmark_output[step]:.1f} s" for step in ("storing", "fitting", "scoring")
    )
    passed = peak_gigabytes < MEMORY_LIMIT_GB and all(
        result["converged"] for result in benchmark_output["results"]
    )
    return Check(
        "3,000,000 x 256, 36 decoders", passed, f"peak {peak_gigabytes:.2f} GB; {step_times}, on all cores"
    )


def run_benchmarks(numerics: NumericsBinary) -> Iterator[Check]:
    # Runs first, because a child's peak RSS includes this process's memory at the time of the fork.
    yield bench_paper_size(numerics)
    yield from bench_factors(
        numerics, "strong modes", generate_relu_trials(1, 20, shared_strength=0.7, mode_count=40)
    )
    yield from bench_factors(
        numerics, "weak modes", generate_relu_trials(2, 20, shared_strength=0.25, mode_count=40)
    )
    images = generate_labeled_images(3, 1500, 100, 250)
    yield from compare_svms(numerics, "100,000 x 250", images[:1000], images[1000:], is_timed=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["verify", "bench"])
    parser.add_argument("--shared", type=Path, required=True, help="the directory with peer/ and data/")
    parser.add_argument("--example", type=Path, required=True, help="the built `numerics` example")
    arguments = parser.parse_args()
    numerics = NumericsBinary(arguments.example)
    return not print_checks(
        run_verification(numerics, arguments.shared)
        if arguments.command == "verify"
        else run_benchmarks(numerics)
    )


if __name__ == "__main__":
    sys.exit(main())
