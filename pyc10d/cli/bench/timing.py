"""Times the sides on one case. They take turns, so a change in the machine reaches them all."""

import gc
import time
from collections.abc import Sequence

import numpy as np

import pyc10d
from pyc10d.cli import wording
from pyc10d.cli.bench.cases import Array, Case
from pyc10d.cli.bench.errors import WrongResultError
from pyc10d.cli.bench.record import Result
from pyc10d.cli.bench.sides import Binding, Side
from pyc10d.cli.bench.sizes import format_size

FEWEST_CALLS, MOST_CALLS = 3, 2000
METHOD = (
    "Before each call every rank rewrites its input and passes the library's barrier, untimed. "
    "A call's time is that of its slowest rank; a transfer's is that over its messages. "
    "The libraries take turns, in rotating order, "
    "after a warm-up. The last result of each turn is checked. Percentiles are over all calls "
    "of all turns. Bandwidths come from the median, as nccl-tests defines them."
)


def _take_turn(case: Case, side: Side, binding: Binding, calls: int) -> tuple[Array, float]:
    """Each call's seconds, and those of one with its preparation; the same on every rank."""
    call, barrier, clock = binding.call, side.barrier, time.perf_counter
    source, original = binding.input, case.original
    side.enter()
    case.spoil_output()
    seconds = []
    gc.disable()  # with torch imported, a collection takes tens of milliseconds
    try:
        turn_start = clock()
        for _ in range(calls):
            np.copyto(source, original)
            barrier()
            start = clock()
            call()
            seconds.append(clock() - start)
        pace = (clock() - turn_start) / calls
    finally:
        gc.enable()
    # A rank that began to check now would take CPU and memory from one still in its last call.
    barrier()
    binding.finish()
    is_wrong = np.zeros(case.ranks)
    is_wrong[case.rank] = not case.is_right(binding.output)
    slowest = np.array([*seconds, pace, *is_wrong])
    pyc10d.all_reduce(slowest, pyc10d.ReduceOp.MAX)
    if wrong := np.flatnonzero(slowest[calls + 1 :]).tolist():
        raise WrongResultError(
            f"{side.label} gave {wording.ranks(wrong)} a wrong {case.collective.name} of "
            f"{format_size(case.size)} of {case.dtype}. Do not rely on that installation."
        )
    return slowest[:calls] / case.messages, float(slowest[calls])


def _summary(case: Case, side: Side, seconds: Array) -> Result:
    def rounded(value: float) -> float:
        return float(f"{value:.5g}")

    least, p50, p90, p99 = np.percentile(seconds * 1e6, [0, 50, 90, 99])
    bandwidth = case.size / p50 / 1e3
    return Result(
        collective=case.collective.name,
        dtype=case.dtype if case.size else None,
        op=case.op,
        ranks=case.ranks,
        bytes=case.size,
        label=side.label,
        library=side.library,
        transport=side.transport,
        algorithm=side.algorithm,
        calls=len(seconds),
        min_us=rounded(least),
        p50_us=rounded(p50),
        p90_us=rounded(p90),
        p99_us=rounded(p99),
        mean_us=rounded(seconds.mean() * 1e6),
        algbw_gb_s=rounded(bandwidth),
        busbw_gb_s=rounded(bandwidth * case.collective.bus_factor(case.ranks)),
    )


def measure(case: Case, sides: Sequence[Side], turns: int, turn_seconds: float) -> list[Result]:
    entries = []
    for side in sides:
        side.enter()
        binding = side.bind(case)
        # A first call may connect or allocate, which would spoil the estimate.
        _take_turn(case, side, binding, 1)
        _, pace = _take_turn(case, side, binding, FEWEST_CALLS)
        calls = int(min(max(turn_seconds / pace, FEWEST_CALLS), MOST_CALLS))
        entries.append((side, binding, calls))
    samples: list[list[Array]] = [[] for _ in sides]
    for turn in range(turns):
        for index in np.roll(range(len(sides)), turn):
            samples[index].append(_take_turn(case, *entries[index])[0])
    return [
        _summary(case, side, np.concatenate(parts))
        for side, parts in zip(sides, samples, strict=True)
    ]
