"""Running the bundle's programs, each in a process and with a deadline of its own."""

import glob
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Finished:
    # One of passed, skipped, failed and not run.
    status: str
    stdout: str = ""
    stderr: str = ""

    def figures(self) -> dict[str, Any]:
        """A benchmark ends its output with a line of JSON."""
        return json.loads(self.stdout.splitlines()[-1]) if self.status == "passed" else {}


def our_environment() -> dict[str, str]:
    """Where CUDA's libraries are not installed for the whole machine, PyTorch has its own.

    PyTorch itself must not get these paths, since the system's cuBLAS may not be the one that it was built with.
    """
    of_pytorch = [folder for path in sys.path for folder in glob.glob(f"{glob.escape(path)}/nvidia/*/lib")]
    folders = [*filter(None, [os.environ.get("LD_LIBRARY_PATH")]), "/usr/local/cuda/lib64", *of_pytorch]
    # The device tests look for their fixtures under that folder.
    return os.environ | {"LD_LIBRARY_PATH": ":".join(folders), "CARGO_MANIFEST_DIR": str(HERE)}


@dataclass(frozen=True)
class Runner:
    # Of the whole run, by `time.monotonic`.
    deadline: float

    def run(self, command: list[str], seconds: float, environment: dict[str, str] | None = None) -> Finished:
        """A failure or a timeout is a result too, so that the rest is still measured."""
        left = self.deadline - time.monotonic()
        if left <= 0:
            return Finished("not run")
        try:
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, stdout=pipe, stderr=pipe, env=environment, errors="replace", start_new_session=True
            )
        except OSError as error:
            return Finished("failed", stderr=str(error))
        try:
            stdout, stderr = process.communicate(timeout=min(seconds, left))
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            stdout, stderr = process.communicate()
            return Finished("failed" if seconds < left else "not run", stdout, f"{stderr}\nIt ran out of time.")
        if process.returncode != 0:
            return Finished("failed", stdout, f"{stderr}\nIt ended with status {process.returncode}.")
        return Finished("skipped" if "skipped: " in stdout else "passed", stdout, stderr)
