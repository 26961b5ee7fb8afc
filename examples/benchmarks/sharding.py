"""`fully_sharded` beside `data_parallel`, and beside PyTorch's FSDP2 and DDP. It needs MPI and torch.

Each process has one thread. A peak is that of the largest process.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from measure import KEEP_FREED_MEMORY, Contender, one_after_another, rate_in_last_line, report
from process import HERE, build
from training import ours

LARGE = {"width": 512, "depth": 24, "heads": 8}
SMALL = {"width": 128, "depth": 4, "heads": 4}
STRATEGIES = ["data_parallel", "fully_sharded"]
PRECISIONS = {"f32": "32", "bf16": "bf16-mixed"}


def on_ranks(programs: Path, ranks: int, seconds: float, sizes: dict[str, int], *flags: str) -> Contender:
    model = [f"--model.{key}={value}" for key, value in sizes.items()]
    one = ours(programs, "vit", seconds, *model, "--optimizer.type=adamw", "--trainer.threads=1", *flags)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks]
    return replace(one, command=[*mpirun, *one.command])


def peer(wrapper: str, precision: str, seconds: float, sizes: dict[str, int], batch: int) -> Contender:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    words = [wrapper, precision, f"--seconds={seconds}", f"--sizes={json.dumps(sizes)}", f"--batch={batch}"]
    return Contender([*torchrun, HERE / "sharding_peer.py", *words], rate_in_last_line, environment=KEEP_FREED_MEMORY)


def speed(programs: Path, sizes: dict[str, int], batch: int, seconds: float, rounds: int) -> None:
    contenders = {}
    for precision, key in PRECISIONS.items():
        for strategy in STRATEGIES:
            flags = [f"--strategy.type={strategy}", f"--data.batch_size={batch}", f"--trainer.precision={key}"]
            contenders[f"`{strategy}`, {precision}"] = on_ranks(programs, 2, seconds, sizes, *flags).alone
        for wrapper in ["FSDP2", "DDP"]:
            contenders[f"{wrapper}, {precision}"] = peer(wrapper, precision, seconds, sizes, batch).alone
    title = f"2 processes, width {sizes['width']}, batch {batch}"
    report(title, [one_after_another(contenders) for _ in range(rounds)], list(contenders)[:1])


def memory(programs: Path) -> None:
    print("\n| Peak MiB in one of 4 processes | Saving at the end | And in the background |\n|---|---:|---:|")
    for strategy, has_sample in [("data_parallel", False), ("fully_sharded", False), ("fully_sharded", True)]:
        flags = [f"--strategy.type={strategy}", "--data.batch_size=8", "--trainer.max_steps=6", "--export=weights"]
        flags += ["--data.dir=null", "--data.sample"] * has_sample
        peaks = [
            on_ranks(programs, 4, 600, LARGE, *flags, *saving).alone().peak_mib
            for saving in ([], ["--checkpoint.every_n_steps=2"])
        ]
        name = f"`{strategy}`" + ", with `data.sample`" * has_sample
        print(f"| {name} | {peaks[0]:,.0f} | {peaks[1]:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    programs = build("--features=mpi")
    memory(programs)
    speed(programs, LARGE, 8, args.seconds, args.rounds)
    speed(programs, SMALL, 32, args.seconds / 3, args.rounds)


if __name__ == "__main__":
    main()
