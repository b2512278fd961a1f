"""The check groups that compare results. None is timed, so they run concurrently."""

import math
from collections.abc import Iterator

from harness import Check, SweepReport, format_cluster_table, quote_path
from host import FAST_PATHS, Host, check_fast_paths

# Dropout masks are a deterministic function of the RNG key, so only rounding differs between devices.
RELATIVE_TOLERANCE = {"f32": 0.002, "bf16": 0.03}
ABSOLUTE_TOLERANCE = {"f32": 0.002, "bf16": 0.02}
# Adam's first steps follow the gradient's sign, so rounding affects the loss more than a sampled trial.
LOSS_TOLERANCE = {"f32": 0.02, "bf16": 0.08}

TRAINING_SWEEP = "data = { source = 'gratings', folds = 1, limit = 200 }\ntrain.epochs = 1\n"
SAMPLING_SWEEP = """
data = { source = 'gratings', folds = 1 }
variability = { stimuli = 3, trials = 120, test_dropout = [0.5, 0.2] }
accuracy = { images = 100, trials = 2 }
shuffle = { images = 10, trials = 20 }
"""
COMPARED_COLUMNS = [  # table, column, whether the tolerance is relative
    ("variability", "fano", True),
    ("variability", "noise_corr", False),
    ("variability", "pooled_corr", False),
    ("accuracy", "single_trial", False),
    ("shuffle", "shuffled", False),
]


def compute_max_difference(
    actual: SweepReport, expected: SweepReport, table: str, column: str, is_relative: bool
) -> float:
    pairs = zip(actual.get_column(table, column), expected.get_column(table, column), strict=True)
    differences = [abs(a - b) / (abs(b) if is_relative else 1) for a, b in pairs]
    return math.nan if any(map(math.isnan, differences)) else max(differences)


def check_agreement(host: Host) -> Iterator[Check]:
    with host.open_workspace([]) as reference_workspace:
        training_reference = reference_workspace.run_sweep(
            TRAINING_SWEEP + format_cluster_table("cpu", "f32")
        )
        reference_workspace.run_mcctl("export", "sweep", "--out", "trained")
        weights_path = reference_workspace.directory / "trained/weights.safetensors"
        sampling_sweep = f"{SAMPLING_SWEEP}model.weights = {quote_path(weights_path)}\n"
        sampling_reference = reference_workspace.run_sweep(
            sampling_sweep + format_cluster_table("cpu", "f32")
        )
        for precision, disabled_paths in [("f32", []), ("bf16", []), ("bf16", FAST_PATHS)]:
            with host.open_workspace(disabled_paths) as workspace:
                report = workspace.run_sweep(TRAINING_SWEEP + format_cluster_table("cuda", precision))
                yield Check(
                    f"{'unfused' if disabled_paths else 'fast'} paths against the CPU in f32",
                    None,
                    report.format_devices(),
                )
                difference = compute_max_difference(report, training_reference, "training", "loss", True)
                yield Check(
                    "  loss", difference <= LOSS_TOLERANCE[precision], f"relative difference {difference:.5f}"
                )
                report = workspace.run_sweep(sampling_sweep + format_cluster_table("cuda", precision))
                for table, column, is_relative in COMPARED_COLUMNS:
                    difference = compute_max_difference(
                        report, sampling_reference, table, column, is_relative
                    )
                    tolerance = (RELATIVE_TOLERANCE if is_relative else ABSOLUTE_TOLERANCE)[precision]
                    # An accuracy over 200 trials has a resolution of 0.005.
                    tolerance += 0 if table == "variability" else 0.01
                    yield Check(
                        f"  {column}",
                        difference <= tolerance,
                        f"max difference {difference:.5f}, tolerance {tolerance:.3f}",
                    )
                yield check_fast_paths(workspace, disabled_paths)


def check_concurrent_training(host: Host) -> Iterator[Check]:
    training_tables = []
    for learning_rates in ["[1e-4]", "[1e-4, 2e-4, 3e-4, 1e-3]"]:
        with host.open_workspace([]) as workspace:
            sweep_toml = (
                TRAINING_SWEEP.replace("epochs = 1", "epochs = 2")
                + f"grid.train.learning_rate = {learning_rates}\n"
            )
            report = workspace.run_sweep(sweep_toml + format_cluster_table("cuda"))
            training_tables.append(report.tables["training"][:2])
    losses = [[row["loss"] for row in table] for table in training_tables]
    yield Check(
        "concurrent training is bit-identical to training one network",
        losses[0] == losses[1],
        f"losses {losses}",
    )


def check_demo(host: Host) -> Iterator[Check]:
    with host.open_workspace([]) as workspace:
        workspace.run_mcctl("init", "demo.toml")
        report = workspace.run_sweep(
            format_cluster_table("cuda")
            + (workspace.directory / "demo.toml").read_text().split("[cluster]")[0]
        )
        accuracy = max(report.get_column("accuracy", "single_trial"))
        message = f"{report.summary['tasks']} tasks in {report.seconds:.0f} s, accuracy {accuracy:.2f}"
        yield Check(
            "the demo sweep completes and learns", report.summary["complete"] and accuracy > 0.4, message
        )
        yield check_fast_paths(workspace, [])
