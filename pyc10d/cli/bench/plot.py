"""Draws time against size: one panel a collective, one colour a library, one dash a dtype."""

import itertools
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from pyc10d.cli.bench import table
from pyc10d.cli.bench.record import Result, Run
from pyc10d.cli.bench.sizes import format_size

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers differ too.
_RIVAL_LOOKS = {"mpi": ("#D55E00", "s"), "gloo": ("#009E73", "^")}
_OWN_LOOKS = [("#0072B2", "o"), ("#CC79A7", "D"), ("#56B4E9", "v"), ("#E69F00", "P"), ("k", "X")]
_DASHES = [(), (4, 2), (1, 1), (5, 1, 1, 1), (8, 2), (1, 3), (3, 1, 1, 1, 1, 1), (2, 4)]
_MOST_SIZE_TICKS = 6

_Styles = dict[str | None, dict[str, Any]]


def _format_time(microseconds: float, _: object = None) -> str:
    for unit, factor in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= factor:
            return f"{microseconds / factor:.3g} {unit}"
    return f"{microseconds:.3g} \N{MICRO SIGN}s"


def _styles(results: list[Result]) -> tuple[_Styles, _Styles]:
    """By label, and by dtype."""
    own_looks = itertools.cycle(_OWN_LOOKS)
    looks: _Styles = {}
    for label, library in {result.label: result.library for result in results}.items():
        colour, marker = _RIVAL_LOOKS.get(library) or next(own_looks)
        looks[label] = {"color": colour, "marker": marker, "markersize": 4}
    dtypes = dict.fromkeys(result.dtype for result in results if result.bytes)
    return looks, {
        dtype: {"linestyle": (0, dashes) if dashes else "-"}
        for dtype, dashes in zip(dtypes, itertools.cycle(_DASHES))
    }


def _draw_lines(axes: Axes, results: list[Result], looks: _Styles, dashes: _Styles) -> None:
    for label, dtype in dict.fromkeys((result.label, result.dtype) for result in results):
        points = sorted(
            (r.bytes, r.p50_us) for r in results if (r.label, r.dtype) == (label, dtype)
        )
        axes.plot(*zip(*points, strict=True), **looks[label], **dashes[dtype])
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    sizes = [result.bytes for result in results]
    low, high = math.ceil(math.log2(min(sizes))), math.floor(math.log2(max(sizes)))
    stride = max(1, math.ceil((high - low + 1) / _MOST_SIZE_TICKS))
    ticks = [1 << power for power in range(high, low - 1, -stride)] or sizes[:1]
    axes.set_xticks(ticks, [format_size(tick) for tick in ticks])
    bottom, top = axes.get_ylim()
    if top / bottom < 30:  # too few powers of ten to read a time from
        steps = (1, 2, 5) if top / bottom > 5 else range(1, 10)
        axes.yaxis.set_major_locator(LogLocator(subs=steps))
    axes.yaxis.set_major_formatter(FuncFormatter(_format_time))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("size")
    axes.grid(color="0.9")


def _draw_bars(axes: Axes, results: list[Result], looks: _Styles) -> None:
    """For barrier, which has no size."""
    times = [result.p50_us for result in results]
    bars = axes.bar(range(len(times)), times, color=[looks[r.label]["color"] for r in results])
    axes.bar_label(bars, [_format_time(time) for time in times])
    axes.set_xticks([])
    axes.yaxis.set_major_formatter(FuncFormatter(_format_time))


def save(run: Run, path: Path) -> None:
    names = list(dict.fromkeys(result.collective for result in run.results))
    columns = 2 if len(names) == 4 else min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(max(4.8 * columns, 7), 3.4 * rows + 1), layout="constrained")
    looks, dashes = _styles(run.results)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1)
        results = [result for result in run.results if result.collective == name]
        if all(result.bytes for result in results):
            _draw_lines(axes, results, looks, dashes)
        else:
            _draw_bars(axes, results, looks)
        title = f"{name} ({results[0].op})" if results[0].op else name
        remark = run.remark_on(name)
        axes.set_title(title, fontweight="bold", pad=16 if remark else 6)
        axes.text(0.5, 1.02, remark, transform=axes.transAxes, ha="center", fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if index % columns == 0:
            axes.set_ylabel("median time a call (lower is better)")
    keys = [Line2D([], [], label=label, **look) for label, look in looks.items()]
    heading = table.setting(run)
    if len(dashes) > 1:
        keys += [Line2D([], [], label=dtype, color="0.3", **dash) for dtype, dash in dashes.items()]
    elif dashes:
        heading += f", {next(iter(dashes))}"
    figure.suptitle(heading, fontsize=10, color="0.3")
    figure.legend(handles=keys, loc="outside lower center", ncols=2 + columns, frameon=False)
    figure.savefig(path, format=path.suffix[1:].lower(), dpi=150)
