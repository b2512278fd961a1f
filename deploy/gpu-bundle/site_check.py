"""Tests mcctl on this host's GPU: agreement with the CPU, speed with and without fast paths, utilization."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import correctness
import rates
from harness import Check, print_checks
from host import Host

CheckGroup = Callable[[Host], Iterator[Check]]

# Stages run in order, and the check groups of a stage run concurrently.
STAGES: list[dict[str, CheckGroup]] = [
    {
        "demo": correctness.check_demo,
        "agreement": correctness.check_agreement,
        "packs": correctness.check_concurrent_training,
        "baseline": rates.compile_baseline,
    },
    {"speed": rates.check_speed},
    {"utilization": rates.check_utilization},
    {"paths": rates.check_path_speed},
    {"cpu": rates.check_cpu_speed},
]
# Limits each stage to this fraction of `--timeout`, so that a hang leaves time for the other stages.
MAX_STAGE_TIMEOUT_FRACTION = 0.4


def run_group(name: str, group: CheckGroup, host: Host) -> list[Check]:
    """Returns the group's checks. An exception or timeout is appended as a failed check."""
    checks: list[Check] = []
    try:
        checks.extend(group(host))
    except Exception as error:  # noqa: BLE001
        checks.append(Check(f"the check group `{name}` completes", False, f"{type(error).__name__}: {error}"))
    return checks


def main() -> None:
    group_names = [name for stage in STAGES for name in stage]
    parser = argparse.ArgumentParser(prog="check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="simulate a GPU on the CPU")
    parser.add_argument("--peer", type=Path, help="the PyTorch baseline's directory, to compare with mcctl")
    parser.add_argument("--only", nargs="+", choices=group_names, default=group_names)
    parser.add_argument("--seconds", type=float, default=8, help="how long to time each rate")
    parser.add_argument("--timeout", type=float, default=465, help="seconds for all checks together")
    parser.add_argument("--out", type=Path, default="check.json", help="rewritten after each stage")
    parser.add_argument("--binary-directory", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()

    deadline, passed, results = time.monotonic() + args.timeout, True, {}
    host = Host(args.binary_directory, args.cpu, args.peer, args.seconds)
    for stage in STAGES:
        start_time = time.monotonic()
        stage_deadline = min(deadline, start_time + MAX_STAGE_TIMEOUT_FRACTION * args.timeout)
        stage_host = replace(host, deadline=stage_deadline)
        with ThreadPoolExecutor(len(stage)) as pool:
            futures = {
                name: pool.submit(run_group, name, group, stage_host)
                for name, group in stage.items()
                if name in args.only
            }
        elapsed_seconds = round(time.monotonic() - start_time, 1)
        for name, future in futures.items():
            passed &= print_checks(future.result())
            results[name] = {"stage_seconds": elapsed_seconds, "checks": list(map(asdict, future.result()))}
        args.out.write_text(json.dumps({"passed": passed, "parts": results}, indent=1))
    print("Every check passed." if passed else "Some checks FAILED.", f"The results are in {args.out}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
