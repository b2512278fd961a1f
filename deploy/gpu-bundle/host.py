"""The machine under test, and the settings with which `check` runs mcctl on it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import Check, Workspace, open_workspace, run_command

FAST_PATHS = ["masks", "epilogue", "convolution", "norm", "adam", "graphs"]


@dataclass
class Host:
    binary_directory: Path
    is_simulated: bool
    baseline_directory: Path | None
    seconds: float  # duration of each timed run
    deadline: float | None = None

    def get_variables(self, disabled_paths: list[str]) -> dict[str, str]:
        return {
            "MCCTL_PLAIN": ",".join(disabled_paths),
            **({"MCCTL_SIMULATED_CARDS": "1"} if self.is_simulated else {}),
        }

    @contextmanager
    def open_workspace(self, disabled_paths: list[str]) -> Iterator[Workspace]:
        with open_workspace(self.binary_directory, None, **self.get_variables(disabled_paths)) as workspace:
            workspace.deadline = self.deadline
            yield workspace

    def run_binary(self, name: str, arguments: list[str], disabled_paths: list[str]) -> str:
        command = [str(self.binary_directory / name), *arguments]
        return run_command(command, self.get_variables(disabled_paths), self.deadline)


def check_fast_paths(workspace: Workspace, disabled_paths: list[str]) -> Check:
    gpus = [
        worker["card"] for worker in json.loads(workspace.run_mcctl("workers", "--json")) if worker["card"]
    ]
    warnings = [line for line in workspace.run_mcctl("logs").splitlines() if " WARN " in line]
    expected_paths = {path for path in FAST_PATHS if path not in disabled_paths}
    # Only some GPUs and precisions support `convolution`. If its self-test fails, the worker logs a warning.
    passed = (
        bool(gpus)
        and all(expected_paths ^ {*gpu["fast_paths"]} <= {"convolution"} for gpu in gpus)
        and not warnings
    )
    return Check("  fast paths", passed, "\n".join([str(gpus), *warnings]))
