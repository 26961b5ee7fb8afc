"""Two single-thread processes under mpirun, beside one and beside Lightning's DDP. Ratios are to the one."""

import argparse
from dataclasses import replace

from measure import one_after_another, report
from process import build
from training import lightning, ours
from workloads import WORKLOADS

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs = build("--features=mpi")
    for workload in WORKLOADS:
        one = ours(programs, workload, args.seconds, "--strategy.type=data_parallel", "--trainer.threads=1")
        contenders = {
            "1 process": one.alone,
            "2 processes": replace(one, command=[*MPIRUN, *one.command]).alone,
            "Lightning, 2 processes": lightning(workload, args.seconds, "--replicas=2").alone,
        }
        report(f"`{workload}`", [one_after_another(contenders) for _ in range(args.rounds)], ["1 process"])


if __name__ == "__main__":
    main()
