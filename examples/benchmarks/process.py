"""Building the benchmarks' programs, and running one as a user would."""

import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
# A child's peak memory starts at its parent's, so a small process stands between it and this one.
REPORT_PEAK = """
import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print("", usage.ru_maxrss, end="")
sys.exit(status != 0)
"""


def build(*flags: str) -> Path:
    """Builds the programs, and returns their folder."""
    # A benchmark turns on more features of a dependency. Without one here, everything would be built twice.
    targets = ["--bins", "--bench", "loops"]
    subprocess.run(["cargo", "build", "--release", "--quiet", *targets, *flags], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"


def build_bench(name: str) -> Path:
    """Builds one of the benchmarks that are in Rust, and returns its program."""
    command = ["cargo", "build", "--release", "--quiet", "--bench", name, "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return next(Path(each["executable"]) for each in messages if each.get("target", {}).get("name") == name)


@dataclass(frozen=True)
class Finished:
    output: str
    peak_mib: float


class Process:
    """A running program. Its standard error is a terminal, so that progress bars are drawn."""

    def __init__(self, command: Sequence[object], folder: Path | None = None, **environment: str) -> None:
        self.words = [str(word) for word in command]
        self.output = tempfile.TemporaryFile("w+")
        self.shown = bytearray()
        self.screen, terminal = pty.openpty()
        self.watcher = threading.Thread(target=self.watch, daemon=True)
        self.watcher.start()
        self.child = subprocess.Popen(
            [sys.executable, "-S", "-c", REPORT_PEAK, *self.words],
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=terminal,
            cwd=folder,
            env=os.environ | {"TERM": "xterm"} | environment,
            process_group=0,
        )
        os.close(terminal)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        # Ctrl-C does not reach another process group.
        self.send(signal.SIGKILL)
        self.child.wait()
        self.watcher.join()
        os.close(self.screen)
        self.output.close()

    def watch(self) -> None:
        with suppress(OSError):
            while chunk := os.read(self.screen, 1 << 16):
                self.shown.extend(chunk)

    def is_running(self) -> bool:
        return self.child.poll() is None

    def send(self, number: signal.Signals) -> None:
        """Signals the program and all that it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)

    def wait_until_stopped(self) -> None:
        """Also returns if the program ends."""
        os.waitid(os.P_PID, self.child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def finish(self) -> Finished:
        if self.child.wait() != 0:
            self.watcher.join(timeout=1)
            raise SystemExit(f"{self.words} failed:\n{self.shown[-2000:].decode(errors='replace')}")
        self.output.seek(0)
        printed, _, peak_kib = self.output.read().rpartition(" ")
        return Finished(printed, int(peak_kib) / 1024)


def run(command: Sequence[object]) -> Finished:
    with Process(command) as process:
        return process.finish()
