"""`local_sgd` beside `data_parallel`, on two hosts with a slow link between them.

The hosts are network namespaces, so it needs root, iproute2 and Open MPI. Each contender trains the `mlp`
for the same number of updates, and ratios are to `data_parallel`.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from process import build, run
from workloads import DATA_DIR, WORKLOADS

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
LOCAL_SGD = "--strategy.type=local_sgd"
CONTENDERS = {
    "`data_parallel`": ["--strategy.type=data_parallel"],
    "`local_sgd`, rounds of 8": [LOCAL_SGD, "--strategy.sync_every=8"],
    "`local_sgd`, rounds of 50": [LOCAL_SGD, "--strategy.sync_every=50"],
}


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def two_hosts(megabits: int) -> Iterator[list[str]]:
    """The names of two namespaces, joined by a cable that carries this much per second each way."""
    hosts = [f"candle-lightning-{os.getpid()}-{number}" for number in (1, 2)]
    with ExitStack() as cleanup:
        for host in hosts:
            ip(f"netns add {host}")
            cleanup.callback(ip, f"netns delete {host}")
        ip(f"link add cable netns {hosts[0]} type veth peer name cable netns {hosts[1]}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ip(f"-n {host} addr add {address}/24 dev cable")
            ip(f"-n {host} link set cable up")
            ip(f"-n {host} link set lo up")
            ip(f"netns exec {host} tc qdisc add dev cable root tbf rate {megabits}mbit burst 128kb latency 100ms")
        yield hosts


def launcher(hosts: list[str], folder: Path) -> list[object]:
    # It stands in for ssh. The second host gets a name of its own, or MPI would take it for the first.
    agent = folder / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {hosts[1]} unshare --uts sh -c "hostname second; $*"\n')
    agent.chmod(0o755)
    mpirun = "mpirun --allow-run-as-root --bind-to none --mca pml ob1 --mca btl tcp,self --mca plm_rsh_agent"
    return ["ip", "netns", "exec", hosts[0], *mpirun.split(), agent, "--host", ",".join(ADDRESSES)]


def train(programs: Path, hosts: list[str], steps: int, flags: list[str]) -> tuple[float, float]:
    """The samples per second, and the accuracy at the end."""
    with tempfile.TemporaryDirectory() as root:
        summary = Path(root) / "summary.json"
        settings = {
            "model.arch": "mlp",
            "data.dir": DATA_DIR,
            "data.batch_size": WORKLOADS["mlp"].batch,
            "optimizer.lr": 1e-3,
            "trainer.threads": 1,
            "trainer.max_steps": steps,
            "trainer.root_dir": root,
            "summary": summary,
        }
        words = [f"--{key}={value}" for key, value in settings.items()]
        run([*launcher(hosts, Path(root)), programs / "fashion-mnist", *words, *flags])
        result = json.loads(summary.read_text())
        return result["samples_per_s"], result["metrics"]["val_acc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, nargs="+", default=[1000, 100])
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    programs = build("--features=mpi")
    for megabits in args.megabits:
        with two_hosts(megabits) as hosts:
            results = {name: train(programs, hosts, args.steps, flags) for name, flags in CONTENDERS.items()}
        reference, _ = results["`data_parallel`"]
        print(f"\n| {megabits:,} Mb/s | Samples per second | Ratio | Accuracy |\n|---|---:|---:|---:|")
        for name, (rate, accuracy) in results.items():
            print(f"| {name} | {rate:,.0f} | {rate / reference:.1f} | {accuracy:.1%} |", flush=True)


if __name__ == "__main__":
    main()
