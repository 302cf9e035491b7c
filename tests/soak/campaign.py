"""Runs many trials, several at once, and adds up their results."""

import contextlib
import math
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from soak import plan, trial
from support import hosts


def _report(planned, results):
    problems = [
        f"  fault {number} ({result.kind}), {problem}: {text}"
        for number, result in enumerate(results, 1)
        for problem, text in result.problems.items()
    ]
    if problems:
        rerun = f"python tests/soak --seed {planned.seed} --faults 1 --parallel 1"
        lines = [f"FAILED; rerun with: {rerun}", *problems, f"  {planned}", results[-1].story]
        print("\n".join(lines), flush=True)


def run(seeds, parallel, faults=math.inf, timeout_s=None):
    """A trial for each seed, until that many faults have struck. Returns each fault's Result."""
    seeds, results, is_over = iter(seeds), [], threading.Event()

    def work():
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(is_over.set)
            network = None
            for seed in seeds:
                planned = plan.make(seed, timeout_s)
                if planned.layout and not network:
                    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                    network = cleanup.enter_context(hosts.Network(folder, plan.HOSTS))
                outcome = trial.run(planned, network)
                _report(planned, outcome)
                results.extend(outcome)
                if len(results) >= faults or is_over.is_set():
                    break

    with ThreadPoolExecutor(parallel) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(parallel)]:
                worker.result()
        finally:
            is_over.set()
    return results


def _row(name, results):
    counts = [len(results), sum(result.has_second_kill for result in results)]
    counts += [sum(problem in result.problems for result in results) for problem in trial.PROBLEMS]
    times = sorted(result.detection_s for result in results if result.detection_s is not None)
    shares = (0.5, 0.99, 1)
    spread = [f"{times[math.ceil(s * len(times)) - 1]:.2f}" if times else "-" for s in shares]
    return [name, *counts, *spread]


def table(results):
    rows = [["fault", "faults", "second kills", *trial.PROBLEMS, "median s", "99% s", "worst s"]]
    for kind in (*plan.KINDS, "start"):
        if of_kind := [result for result in results if result.kind == kind]:
            rows.append(_row(kind, of_kind))
    rows.append(_row("all", results))
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, map(str, row), widths)) for row in rows)
