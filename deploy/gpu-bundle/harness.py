"""Runs sweeps through the `mcctl` binary, for checks and benchmarks. It needs only the standard library."""

import csv
import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Check:
    """The result of one check or measurement."""

    name: str
    passed: bool | None  # None for a measurement with no threshold
    measured: str
    values: dict[str, float] = field(default_factory=dict)


def print_checks(checks: Iterable[Check]) -> bool:
    """Prints each check as it completes, and returns whether none failed."""
    all_passed = True
    for check in checks:
        status_label = {True: "ok", False: "FAILED", None: "info"}[check.passed]
        print(f"{status_label:7}{check.name}: {check.measured}", flush=True)
        all_passed &= check.passed is not False
    return all_passed


def get_timeout(deadline: float | None) -> float | None:
    """Returns the seconds until `deadline`, a `time.monotonic` value."""
    return None if deadline is None else max(deadline - time.monotonic(), 0)


def run_command(
    command: list[str], variables: dict[str, str], deadline: float | None, directory: Path | None = None
) -> str:
    """Runs `command` with additional environment `variables`, and returns its stdout. Raises if it fails."""
    process = subprocess.run(
        command,
        check=False,
        cwd=directory,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=get_timeout(deadline),
    )
    if process.returncode != 0:
        raise RuntimeError(
            f"`{shlex.join(command)}` exited with status {process.returncode}:\n{process.stderr}"
        )
    return process.stdout


def check_close(name: str, actual: float, expected: float, tolerance: float) -> Check:
    message = f"{actual:.4f}, expected {expected:.4f} ± {tolerance:.4f}"
    return Check(name, abs(actual - expected) <= tolerance, message)


def quote_path(path: Path) -> str:
    """Returns the absolute `path` as a quoted TOML string."""
    return json.dumps(str(path.resolve()), ensure_ascii=False)


@dataclass
class SweepReport:
    """The output of one `mcctl run`."""

    seconds: float  # wall-clock time
    summary: dict[str, Any]
    tables: dict[str, list[dict[str, str]]]

    def get_column(self, table_name: str, column_name: str) -> list[float]:
        return [float(row[column_name] or "nan") for row in self.tables[table_name]]

    def format_devices(self) -> str:
        template = "{model} ({device}, {backend}, {precision})"
        return ", ".join(template.format(**device) for device in self.summary["devices"])


@dataclass
class Workspace:
    """A working directory and an MCCTL_HOME in which to run `mcctl`."""

    binary_directory: Path
    directory: Path
    home: Path
    variables: dict[str, str] = field(default_factory=dict)
    deadline: float | None = None

    def run_mcctl(self, *arguments: str) -> str:
        command = [str(self.binary_directory / "mcctl"), *arguments]
        return run_command(
            command, self.variables | {"MCCTL_HOME": str(self.home)}, self.deadline, self.directory
        )

    def run_sweep(self, sweep_toml: str) -> SweepReport:
        (self.directory / "sweep.toml").write_text(sweep_toml, encoding="utf-8")
        start_time = time.perf_counter()
        summary = json.loads(self.run_mcctl("run", "sweep.toml", "--out", "report", "--json"))
        elapsed_seconds = time.perf_counter() - start_time
        csv_paths = (self.directory / "report/tables").glob("*.csv")
        tables = {path.stem: list(csv.DictReader(path.read_text("utf-8").splitlines())) for path in csv_paths}
        return SweepReport(elapsed_seconds, summary, tables)

    def read_peak_megabytes(self, binary: str) -> float:
        """Returns the largest peak resident set size among this home's running `binary` processes."""
        peak_kibibytes = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                path = (process / "exe").resolve(strict=True)
                if path.name == binary and self.home.resolve() in path.parents:
                    peak_kibibytes.append(int((process / "status").read_text().split("VmHWM:")[1].split()[0]))
            except OSError:
                continue
        return max(peak_kibibytes) * 1024 / 1e6


@contextmanager
def open_workspace(binary_directory: Path, home: Path | None = None, **variables: str) -> Iterator[Workspace]:
    """Creates a temporary workspace. Without `home`, the store is temporary too, so no result is reused."""
    with tempfile.TemporaryDirectory(prefix="mcctl-") as directory:
        workspace = Workspace(
            binary_directory.resolve(),
            Path(directory),
            (home or Path(directory, "home")).resolve(),
            variables,
        )
        try:
            yield workspace
        finally:
            workspace.deadline = None
            workspace.run_mcctl("shutdown")


def format_cluster_table(device: str = "cpu", precision: str = "auto", backend: str = "auto") -> str:
    settings_toml = f"device = '{device}', precision = '{precision}', backend = '{backend}'"
    return f"cluster = {{ kind = 'local', {settings_toml} }}\n"


def measure_baseline(
    python: str,
    baseline_directory: Path,
    device: str,
    workloads: Iterable[str],
    deadline: float | None = None,
) -> dict[str, float]:
    command = [python, str(baseline_directory / "bench.py"), "--device", device, *workloads]
    process = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=get_timeout(deadline))
    rates: dict[str, float] = json.loads(process.stdout)
    return rates
