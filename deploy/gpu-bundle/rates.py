"""The check groups that measure throughput and GPU utilization."""

import json
import os
import statistics
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Check, Workspace, format_cluster_table, measure_baseline
from host import FAST_PATHS, Host, check_fast_paths

MAX_SIZE_GROWTH = 20
MIN_BASELINE_RATIO = 2
MIN_UTILIZATION_PERCENT = 80
POLL_SECONDS = 0.5

# Synthetic images, with CIFAR-10's count and file format.
BATCH_FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
IMAGES_PER_FILE = 10_000
IMAGE_BYTES = 32 * 32 * 3
UNTRAINED_SETTINGS = "data.folds = 1\ntrain.epochs = 0\n"
# For each baseline workload, a function from a size to a sweep file and its trial or image count.
WORKLOADS: dict[str, Callable[[int], tuple[str, int]]] = {
    "train-tuned": lambda size: (
        f"data.limit = {min(size, 100) * 600}\ntrain = {{ epochs = {-(-size // 100)}, augment = true }}",
        min(size, 100) * 3000 * -(-size // 100),
    ),
    "centres-tuned": lambda size: (
        f"{UNTRAINED_SETTINGS}variability = {{ stimuli = {min(size, 10_000)}, trials = 1000 }}",
        1000 * min(size, 10_000),
    ),
    "logits-tuned": lambda size: (
        f"{UNTRAINED_SETTINGS}accuracy = {{ images = {min(size, 10_000)}, trials = {max(size // 10, 1000)} }}",
        min(size, 10_000) * max(size // 10, 1000),
    ),
}
# The `paper` preset's proportions of training, sampling and statistics, at a twentieth of its size.
SIX_FOLD_SWEEP = """
data.source = 'images'
train = { epochs = 5, augment = true }
variability = { epochs = [3], test_dropout = [0.5, 0.2], stimuli = 100, trials = 1000 }
accuracy = { epochs = [3], test_dropout = [0.5, 0.2], images = 10000, trials = 5 }
shuffle = { images = 500, trials = 1000 }
"""
SIMULATED_SIX_FOLD_SWEEP = "data = { source = 'images', limit = 60 }\ntrain.epochs = 1\n"


def write_images(directory: Path) -> None:
    directory.mkdir()
    for name in BATCH_FILES:
        records = bytearray(os.urandom(IMAGES_PER_FILE * (1 + IMAGE_BYTES)))
        records[:: 1 + IMAGE_BYTES] = bytes(image % 10 for image in range(IMAGES_PER_FILE))
        (directory / name).write_bytes(records)


def measure_run_rate(workspace: Workspace, workload: str, target_seconds: float, device: str) -> float:
    """Returns trials or images per second of an `mcctl run` of about `target_seconds`, after warm-up."""
    size, seed = 1, 0
    while True:
        workload_toml, item_count = WORKLOADS[workload](size)
        seed += 1
        report = workspace.run_sweep(
            f"seed = {seed}\ndata.source = 'images'\n{workload_toml}\n{format_cluster_table(device)}"
        )
        next_size = int(size * min(MAX_SIZE_GROWTH, target_seconds / report.seconds))
        if WORKLOADS[workload](next_size)[1] < 1.5 * item_count and seed > 1:
            return item_count / report.seconds
        size = max(size, next_size)


def measure_backend_rates(host: Host, disabled_paths: list[str]) -> dict[str, float]:
    """Returns the back end's throughput per workload, without the scheduler or statistics."""
    rates: dict[str, float] = json.loads(
        host.run_binary("gpu_rates", [str(host.seconds / 10)], disabled_paths)
    )
    return rates


def measure_baseline_rates(host: Host, arguments: list[str]) -> dict[str, float]:
    device = "cpu" if host.is_simulated else "cuda"
    return (
        measure_baseline(sys.executable, host.baseline_directory, device, arguments, host.deadline)
        if host.baseline_directory
        else {}
    )


def compile_baseline(host: Host) -> Iterator[Check]:
    """Populates `torch.compile`'s cache, so that compilation is excluded from the timeout of `speed`."""
    with ThreadPoolExecutor(len(WORKLOADS)) as pool:
        list(pool.map(lambda workload: measure_baseline_rates(host, ["--seconds=0.01", workload]), WORKLOADS))
    yield Check(
        "the baseline", None, "compiled" if host.baseline_directory else "not given; pass --peer DIRECTORY"
    )


def check_speed(host: Host) -> Iterator[Check]:
    baseline_rates = measure_baseline_rates(host, [f"--seconds={host.seconds / 5}", *WORKLOADS])

    def compare_rate(workload: str, scope: str, rate: float, has_target: bool) -> Check:
        name = f"{workload.removesuffix('-tuned')}, {scope}"
        baseline_rate = baseline_rates.get(workload.replace("-one", "-tuned"))
        if baseline_rate is None:
            return Check(name, None, f"{rate:,.0f} per second", {"rate": rate})
        message = f"{rate:,.0f} per second, {rate / baseline_rate:.2f}x the baseline's {baseline_rate:,}"
        passed = rate >= MIN_BASELINE_RATIO * baseline_rate if has_target else None
        return Check(name, passed, message, {"rate": rate, "baseline": baseline_rate})

    for workload, rate in measure_backend_rates(host, []).items():
        yield compare_rate(workload, "back end only", rate, False)
    with host.open_workspace([]) as workspace:
        write_images(workspace.directory / "images")
        for workload in WORKLOADS:
            rate = measure_run_rate(workspace, workload, host.seconds, "cuda")
            yield compare_rate(workload, "end to end", rate, not host.is_simulated)
        yield check_fast_paths(workspace, [])


def check_path_speed(host: Host) -> Iterator[Check]:
    fast_rates = measure_backend_rates(host, [])
    yield Check("the back end with every fast path", None, str(fast_rates), fast_rates)
    for path in FAST_PATHS:
        rates = measure_backend_rates(host, [path])
        relative_rates = [
            f"{name.removesuffix('-tuned')} {rates[name] / fast_rates[name]:.0%}" for name in rates
        ]
        yield Check(f"the back end's speed without {path}", None, ", ".join(relative_rates), rates)


def sample_utilization(workspace: Workspace, stop_event: threading.Event) -> list[float]:
    """Polls the GPU utilization in the workers' heartbeats until `stop_event` is set."""
    samples = []
    while not stop_event.wait(POLL_SECONDS):
        gpus = [
            worker["card"]
            for worker in json.loads(workspace.run_mcctl("workers", "--json"))
            if worker["card"]
        ]
        samples += [gpu["busy_percent"] for gpu in gpus if gpu["busy_percent"] is not None]
    return samples


def check_utilization(host: Host) -> Iterator[Check]:
    with host.open_workspace([]) as workspace, ThreadPoolExecutor(1) as pool:
        write_images(workspace.directory / "images")
        stop_event = threading.Event()
        samples_future = pool.submit(sample_utilization, workspace, stop_event)
        try:
            report = workspace.run_sweep(
                (SIMULATED_SIX_FOLD_SWEEP if host.is_simulated else SIX_FOLD_SWEEP)
                + format_cluster_table("cuda")
            )
        finally:
            stop_event.set()
        utilization_percent = statistics.fmean(samples_future.result())
        yield Check(
            "GPU utilization in a six-fold sweep",
            None if host.is_simulated else utilization_percent > MIN_UTILIZATION_PERCENT,
            f"{utilization_percent:.0f}% over {report.summary['tasks']} tasks in {report.seconds:.0f} s",
            {"busy_percent": utilization_percent, "seconds": report.seconds},
        )


def check_cpu_speed(host: Host) -> Iterator[Check]:
    yield Check("the native kernels on one core", None, "\n" + host.run_binary("kernels", [], []).rstrip())
    with host.open_workspace([]) as workspace:
        write_images(workspace.directory / "images")
        for workload in WORKLOADS:
            rate = measure_run_rate(workspace, workload, host.seconds / 2, "cpu")
            name = f"{workload.removesuffix('-tuned')}, end to end on {len(os.sched_getaffinity(0))} cores"
            yield Check(name, None, f"{rate:,.0f} per second", {"rate": rate})
