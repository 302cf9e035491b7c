"""The results as text."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from pyc10d.cli import wording
from pyc10d.cli.bench.record import Result, Run
from pyc10d.cli.bench.sizes import format_size

_HEADINGS = ["p50 us", "p90 us", "p99 us", "alg GB/s", "bus GB/s"]


def setting(run: Run) -> str:
    ranks, hosts, processor = (run.machine.get(key, "?") for key in ("ranks", "hosts", "processor"))
    return f"{ranks} ranks on {wording.count(hosts, 'host')}, {processor}"


def preamble(run: Run) -> Iterator[str]:
    yield setting(run)
    yield from (f"{label}: {description}" for label, description in run.libraries.items())
    yield from (f"note: {note}" for note in run.notes)


def subject(result: Result) -> str:
    """What the rows of one table have in common."""
    return ", ".join(filter(None, (result.collective, result.dtype, result.op)))


def _row(run: Run, size: str, label: str, cells: Sequence[str]) -> str:
    width = max(map(len, ["library", *run.libraries]))
    return f"{size:>10}  {label:{width}}" + "".join(f" {cell:>9}" for cell in cells)


def head(run: Run, results: Sequence[Result]) -> Iterator[str]:
    remark = run.remark_on(results[0].collective)
    yield ""
    yield subject(results[0]) + (f" ({remark})" if remark else "")
    yield _row(run, "size", "library", _HEADINGS + ["ratio"] * (len(results) > 1))


def rows(run: Run, results: Sequence[Result]) -> Iterator[str]:
    """Those of one size. A ratio is the median over that of the first row."""
    first = results[0]
    for result in results:
        times = (result.p50_us, result.p90_us, result.p99_us)
        cells = [f"{time:.{2 if time < 1000 else 0}f}" for time in times]
        rates = (result.algbw_gb_s, result.busbw_gb_s)
        cells += [f"{rate:.3f}" if result.bytes else "-" for rate in rates]
        if result is first:
            yield _row(run, format_size(result.bytes) if result.bytes else "-", result.label, cells)
        else:
            yield _row(run, "", result.label, [*cells, f"{result.p50_us / first.p50_us:.2f}"])


def foot(results: Sequence[Result]) -> Iterator[str]:
    """`results` are those of a whole table."""
    ratios: dict[str, list[float]] = {}
    for _, (first, *others) in itertools.groupby(results, lambda result: result.bytes):
        for other in others:
            ratios.setdefault(other.label, []).append(other.p50_us / first.p50_us)
    for label, column in ratios.items():
        if len(column) > 1:
            yield (
                f"{label} takes {statistics.geometric_mean(column):.2f} times as long as "
                f"{results[0].label} (geometric mean; {min(column):.2f} to {max(column):.2f})"
            )
