"""The bundle's report: figures first, and the output of what has failed last."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gpu_cases import CASES, Case
from gpu_jobs import Finished

# How far our first losses may be from PyTorch's, as a share of those: in f32, and in bf16.
LOSS_TOLERANCES = {False: 1e-3, True: 2e-2}
SLOWEST_KERNELS = 12


def quoted(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.strip().splitlines()[-40:])


def table(title: str, columns: list[str], rows: list[list[str]]) -> list[str]:
    lines = [f"| {' | '.join(cells)} |" for cells in [columns, ["---", *["--:"] * (len(columns) - 1)], *rows]]
    return [f"## {title}", "", *lines, ""] if rows else []


@dataclass
class Report:
    machine: str
    # By name.
    tests: dict[str, Finished] = field(default_factory=dict)
    # By the case's name and by the contender, which is ours, eager or compiled.
    benchmarks: dict[tuple[str, str], Finished] = field(default_factory=dict)

    def figures(self, case: Case, contender: str) -> dict[str, Any]:
        return self.benchmarks.get((case.name, contender), Finished("not run")).figures()

    def loss_error(self, case: Case) -> float | None:
        ours, eager = (self.figures(case, contender).get("losses") for contender in ["ours", "eager"])
        if not (ours and eager):
            return None
        # JSON has no number that is not finite.
        return max(
            abs(own / other - 1) if own and other else float("inf") for own, other in zip(ours, eager, strict=False)
        )

    def has_other_losses(self, case: Case) -> bool:
        return not (self.loss_error(case) or 0) <= LOSS_TOLERANCES[case.is_bf16]

    def row(self, case: Case) -> list[str]:
        def cell(contender: str, key: str, unit: float) -> str:
            finished = self.benchmarks.get((case.name, contender), Finished(""))
            return f"{finished.figures()[key] / unit:,.0f}" if finished.status == "passed" else finished.status

        against = "compiled" if case.is_against_compiled else "eager"
        own, other = (self.figures(case, contender).get("samples_per_s") for contender in ["ours", against])
        error = self.loss_error(case)
        return [
            f"{case.name}, {'bf16' if case.is_bf16 else 'f32'}",
            *(cell(contender, "samples_per_s", 1) for contender in ["ours", "eager", "compiled"]),
            f"{own / other:.2f}" if own and other else "",
            f"{case.target} of {against}",
            *(cell(contender, "peak_bytes", 1 << 20) for contender in ["ours", against]),
            "" if error is None else f"{error:.1e}" + ", too much" * self.has_other_losses(case),
        ]

    def kernels(self, case: Case) -> list[str]:
        figures = self.figures(case, "ours")
        times = Counter(figures.get("kernel_ms", {}))
        rows = [[name, f"{milliseconds:.3f}"] for name, milliseconds in times.most_common(SLOWEST_KERNELS)]
        if rows:
            rows.append(["all of ours, which leaves out Candle's kernels", f"{sum(times.values()):.3f}"])
            rows.append(["an update while nothing is timed", f"{figures['update_ms']:.3f}"])
        return table(f"Kernels of {case.name}", ["Kernel", "Milliseconds in an update"], rows)

    def failures(self) -> dict[str, Finished]:
        all_runs = self.tests | {", ".join(names): finished for names, finished in self.benchmarks.items()}
        return {name: finished for name, finished in all_runs.items() if finished.status == "failed"}

    def is_success(self) -> bool:
        has_run_all = all(finished.status != "not run" for finished in self.tests.values())
        return has_run_all and not self.failures() and not any(map(self.has_other_losses, CASES))

    def counts(self) -> str:
        statuses = Counter(finished.status for finished in self.tests.values())
        return "Tests: " + ", ".join(f"{statuses[one]} {one}" for one in ["passed", "failed", "skipped", "not run"])

    def summary(self) -> str:
        columns = ["Model", "Samples/s", "Eager", "Compiled", "Ratio", "Target", "Peak MiB", "Its", "Losses differ by"]
        cases = [case for case in CASES if (case.name, "ours") in self.benchmarks]
        failed = [f"- {name} has failed" for name in self.failures()]
        lines = [*table("Beside PyTorch", columns, [self.row(case) for case in cases]), *failed, "", self.counts()]
        return "\n".join(lines)

    def errors(self) -> str:
        return "".join(f"## {name}\n\n{quoted(one.stdout + one.stderr)}\n\n" for name, one in self.failures().items())

    def text(self) -> str:
        unchecked = [[name, one.status] for name, one in self.tests.items() if one.status in ["skipped", "not run"]]
        kernels = [line for case in CASES for line in self.kernels(case)]
        details = [*kernels, *table("Tests that have checked nothing", ["Test", "Status"], unchecked), self.errors()]
        return "\n".join(["# candle-lightning on a GPU", "", quoted(self.machine), "", self.summary(), "", *details])
