"""Benchmarks the scheduler on no-op tasks, over gRPC and NATS, against Ray and Dask in the same run.

`make bench` runs it in a loopback-only network namespace, because Ray probes cloud metadata services.
"""

import importlib
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from harness import Check, Workspace, open_workspace, print_checks
from verify import BINARY_DIRECTORY

IMAGE_COUNT = 1000
BASELINE_TASK_COUNT = 10_000
# With 20,000 trials, each image is a separate task.
SWEEP_TOML = f"""
data = {{ source = 'small', folds = 1 }}
model.channels = [[1]]
train.epochs = 0
accuracy = {{ images = {IMAGE_COUNT}, trials = 20000 }}
cluster = {{ kind = 'local', workers = 0 }}
"""
# A 2x2 grayscale PNG. The data set is minimal because all workers, in one process, each fetch a copy.
PNG_BYTES = bytes.fromhex(
    "89504e470d0a1a0a0000000d494844520000000200000002080000000057dd52f8"
    "0000000b49444154789c636000010000060001fe8c67c80000000049454e44ae426082"
)


@dataclass
class BenchmarkResult:
    rate: float
    status_ms: float
    megabytes: float
    restart_seconds: float


def submit_sweep(workspace: Workspace, seeds: range) -> str:
    (workspace.directory / "sweep.toml").write_text(f"{SWEEP_TOML}grid.seed = {list(seeds)}")
    return workspace.run_mcctl("submit", "sweep.toml").strip()


def time_command(workspace: Workspace, *arguments: str) -> tuple[float, str]:
    start_time = time.perf_counter()
    stdout = workspace.run_mcctl(*arguments)
    return time.perf_counter() - start_time, stdout


def benchmark_mcctl(worker_count: int, task_count: int) -> BenchmarkResult:
    with open_workspace(BINARY_DIRECTORY) as workspace:
        for directory, image_count in [("train/a", 1), ("train/b", 1), ("test/a", IMAGE_COUNT)]:
            (workspace.directory / "small" / directory).mkdir(parents=True)
            for index in range(image_count):
                (workspace.directory / "small" / directory / f"{index}.png").write_bytes(PNG_BYTES)
        warmup_sweep_id, ticket_path = submit_sweep(workspace, range(1)), workspace.home / "coordinator.json"
        with subprocess.Popen(
            [BINARY_DIRECTORY / "examples/noop_workers", ticket_path, warmup_sweep_id, str(worker_count)]
        ) as worker_process:
            while len(json.loads(workspace.run_mcctl("workers", "--json"))) < worker_count:
                time.sleep(0.2)
            workspace.run_mcctl("wait", warmup_sweep_id)
            start_time, latencies = time.perf_counter(), []
            sweep_id = submit_sweep(workspace, range(1, 1 + task_count // IMAGE_COUNT))
            while True:
                elapsed_seconds, stdout = time_command(workspace, "status", sweep_id, "--json")
                latencies.append(elapsed_seconds)
                if (status := json.loads(stdout))["state"] != "running":
                    break
                time.sleep(0.1)
            rate = status["tasks_done"] / (time.perf_counter() - start_time)
            megabytes = workspace.read_peak_megabytes("mcctl")
            worker_process.kill()
        owner_path = next((workspace.home / "generations").glob("*/owner"))
        os.kill(json.loads(owner_path.read_text())["pid"], signal.SIGKILL)
        restart_seconds, _ = time_command(workspace, "retry", sweep_id)
        if json.loads(workspace.run_mcctl("status", sweep_id, "--json"))["tasks_reused"] != task_count:
            raise SystemExit("some results were lost in the coordinator restart")
    return BenchmarkResult(rate, 1000 * statistics.median(latencies), megabytes, restart_seconds)


def run_noop(_: int) -> None:
    pass


def measure_ray_rate() -> float:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray = importlib.import_module("ray")
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR")
    remote_noop = ray.remote(run_noop)
    ray.get([remote_noop.remote(index) for index in range(1000)])
    start_time = time.perf_counter()
    ray.get([remote_noop.remote(index) for index in range(BASELINE_TASK_COUNT)])
    elapsed_seconds = time.perf_counter() - start_time
    ray.shutdown()
    return BASELINE_TASK_COUNT / elapsed_seconds


def measure_dask_rate() -> float:
    dask = importlib.import_module("distributed")
    with dask.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        client.gather(client.map(run_noop, range(-1000, 0)))
        start_time = time.perf_counter()
        client.gather(client.map(run_noop, range(BASELINE_TASK_COUNT)))
        return BASELINE_TASK_COUNT / (time.perf_counter() - start_time)


def run_benchmarks() -> Iterator[Check]:
    large_run = benchmark_mcctl(1000, 100_000)
    yield Check(
        "100,000 tasks on 1,000 workers",
        large_run.rate >= 5000,
        f"{large_run.rate:,.0f} per second, each durable",
    )
    yield Check("  the coordinator's memory", large_run.megabytes < 500, f"{large_run.megabytes:.0f} MB")
    yield Check(
        "  `status` latency under load", large_run.status_ms < 100, f"{large_run.status_ms:.0f} ms (median)"
    )
    yield Check("  coordinator restart", large_run.restart_seconds < 5, f"{large_run.restart_seconds:.2f} s")
    small_run = benchmark_mcctl(1000, 10_000)
    yield Check(
        "  cost per task",
        large_run.rate >= 0.9 * small_run.rate,
        f"{small_run.rate / large_run.rate:.2f}x that of 10,000",
    )
    mcctl_rate, ray_rate, dask_rate = (
        benchmark_mcctl(2, BASELINE_TASK_COUNT).rate,
        measure_ray_rate(),
        measure_dask_rate(),
    )
    measured = (
        f"{mcctl_rate:,.0f} per second: {mcctl_rate / ray_rate:.1f}x Ray's {ray_rate:,.0f}, "
        f"{mcctl_rate / dask_rate:.1f}x Dask's {dask_rate:,.0f}"
    )
    yield Check("10,000 tasks on 2 workers", mcctl_rate >= 2 * max(ray_rate, dask_rate), measured)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.exit(not print_checks(run_benchmarks()))
