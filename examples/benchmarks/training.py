"""Training speed beside PyTorch's. Ratios are to the faster of its eager and compiled loops."""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from measure import HERE, Result, build, in_turns, report, run
from workloads import DATA_DIR, WORKLOADS


def ours(programs: Path, workload: str, seconds: float, *flags: str, launcher: Sequence[str] = ()) -> Result:
    with tempfile.TemporaryDirectory() as root:
        summary = Path(root) / "summary.json"
        settings = {
            "model.arch": workload,
            "data.dir": DATA_DIR,
            "data.batch_size": WORKLOADS[workload].batch,
            "strategy.type": "single_device",
            "trainer.max_epochs": -1,
            "trainer.max_time": f"{seconds * 1000:.0f}ms",
            "trainer.limit_val_batches": 0,
            "trainer.root_dir": root,
            "summary": summary,
        }
        words = [f"--{key}={value}" for key, value in settings.items()]
        _, peak = run([*launcher, programs / "fashion-mnist", *words, *flags])
        return Result(json.loads(summary.read_text())["samples_per_s"], peak)


def pytorch(workload: str, seconds: float, peer: str, *flags: str) -> Result:
    output, peak = run([sys.executable, HERE / "throughput.py", workload, peer, "--seconds", seconds, *flags])
    return Result(json.loads(output.splitlines()[-1])["samples_per_s"], peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs = build()
    for workload in args.workloads:
        contenders = {"candle-lightning": partial(ours, programs, workload, args.seconds)}
        if workload == "cnn":
            contenders["the same, hand-written `forward`"] = partial(
                contenders["candle-lightning"], "--model.fused=false"
            )
        peers = {f"PyTorch, {peer}": partial(pytorch, workload, args.seconds, peer) for peer in ("eager", "compiled")}
        results = in_turns({**contenders, **peers}, args.rounds)
        report(f"`{workload}`, batch {WORKLOADS[workload].batch}", results, max(results[peer].rate for peer in peers))


if __name__ == "__main__":
    main()
