"""Two single-thread processes under mpirun, beside one and beside Lightning's DDP. Ratios are to the one."""

import argparse
from functools import partial

from measure import build, in_turns, report
from training import ours, pytorch
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs = build("--features=mpi")
    for workload in WORKLOADS:
        one = partial(ours, programs, workload, args.seconds, "--strategy.type=data_parallel", "--trainer.threads=1")
        contenders = {
            "1 process": one,
            "2 processes": partial(one, launcher=["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]),
            "Lightning, 2 processes": partial(pytorch, workload, args.seconds, "lightning", "--replicas=2"),
        }
        results = in_turns({**contenders}, args.rounds)
        report(f"`{workload}`", results, results["1 process"].rate)


if __name__ == "__main__":
    main()
