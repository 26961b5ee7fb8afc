"""How long a checkpoint holds training up, beside a plain copy of as many bytes. It needs numpy.

The model is a `vit` of width 512 and depth 24 with Adam. The times are those of the profiler's trace.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from process import build, run

SAVES, UPDATES_BETWEEN = 5, 20


def seconds_to_copy(size: int) -> float:
    source = np.ones(size, np.uint8)
    started = time.perf_counter()
    source.copy()
    return time.perf_counter() - started


def main() -> None:
    settings = {
        "data.sample": "true",
        "data.batch_size": 4,
        "model.arch": "vit",
        "model.width": 512,
        "model.depth": 24,
        "model.heads": 8,
        "strategy.type": "single_device",
        # The run's last save is off the rhythm, and has nothing to wait behind.
        "trainer.max_steps": (SAVES + 1) * UPDATES_BETWEEN - 1,
        "trainer.limit_val_batches": 0,
        "trainer.profiler": "true",
        "checkpoint.every_n_steps": UPDATES_BETWEEN,
        "checkpoint.every_n_epochs": 0,
    }
    with tempfile.TemporaryDirectory() as root:
        words = [f"--{key}={value}" for key, value in settings.items()]
        run([build() / "fashion-mnist", *words, f"--trainer.root_dir={root}"])
        size = next(Path(root).rglob("*.ckpt")).stat().st_size
        trace = json.loads(next(Path(root).rglob("trace.json")).read_text())
    *periodic, last = (event["dur"] / 1e6 for event in trace if event["name"] == "checkpoint")
    print(f"| {size / 1e6:.0f} MB | Seconds |\n|---|---:|")
    print(f"| a plain copy | {statistics.median(seconds_to_copy(size) for _ in range(SAVES)):.2f} |")
    print(f"| the first save holds training up for | {periodic[0]:.2f} |")
    print(f"| a later one | {statistics.median(periodic[1:]):.2f} |")
    print(f"| the run's last save, which is written at once | {last:.2f} |")


if __name__ == "__main__":
    main()
