"""Runs a command in a subprocess, and measures its wall time, processor time and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

BIN_DIRECTORY = Path(sys.executable).parent


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str

    def __add__(self, other):
        return Cost(
            self.seconds + other.seconds, self.cpu_seconds + other.cpu_seconds, max(self.gigabytes, other.gigabytes), ""
        )

    def __str__(self):
        return f"{self.seconds:.{1 if self.seconds >= 2 else 2}f} s, {self.gigabytes:.2f} GB"


def run_command(*command, native_blas=True, exit_codes=(0,)):
    """Run and measure `command`. `native_blas` unsets the variables that pin OpenBLAS to an older kernel."""
    environment = {k: v for k, v in os.environ.items() if not (native_blas and k.startswith("OPENBLAS_"))}
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as stderr:
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=stderr, env=environment
        ) as process:
            output = process.stdout.read().decode()
            _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in exit_codes:
            stderr.seek(0)
            raise RuntimeError(f"{command} failed:\n{output[-2_000:]}{stderr.read().decode()[-2_000:]}")
    return Cost(
        time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1_024 / 1e9, output
    )


def run_function(function, *arguments, **options):
    """Run `module.function` of this package. If it prints a number last, that is its time without imports."""
    module, name = function.split(".")
    program = f"import sys; from benchmarks.{module} import {name}; {name}(*sys.argv[1:])"
    cost = run_command(sys.executable, "-c", program, *arguments, **options)
    seconds = float(cost.output.split()[-1]) if cost.output else cost.seconds
    return Cost(seconds, cost.cpu_seconds, cost.gigabytes, cost.output)


def run_peer(function, *arguments):
    """Run a peer under each OpenBLAS setting, and return the fastest."""
    settings = (True, False) if "OPENBLAS_CORETYPE" in os.environ else (True,)
    return min(
        (run_function(function, *arguments, native_blas=native) for native in settings), key=lambda cost: cost.seconds
    )


def run_median(measure, *arguments, run_count=3):
    """Return the median run, for work so short that one run is mostly noise."""
    return sorted((measure(*arguments) for _ in range(run_count)), key=lambda cost: cost.seconds)[run_count // 2]
