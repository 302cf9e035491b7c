"""Shows a run as it goes, and saves it at the end."""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from pyc10d.cli.bench import record, table
from pyc10d.cli.bench.progress import ProgressBar
from pyc10d.cli.bench.record import Result, Run

# Plain data, so that it can cross from rank 0 to the process that started the ranks.
Event = dict[str, Any]
Listener = Callable[[Event], None]


class Reporter:
    _run: Run

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._bar = ProgressBar(sys.stderr)
        self._table: list[Result] = []

    def __call__(self, event: Event) -> None:
        match event["kind"]:
            case "begin":
                self._begin(Run(**event["run"]))
            case "progress":
                self._bar.draw(event["done"], event["total"], event["text"])
            case "results":
                self._add([Result(**result) for result in event["results"]])
            case "warning":
                self._warn(event["text"])
            case "end":
                self._end()

    def replay(self, run: Run) -> None:
        self._begin(replace(run, results=[], warnings=[]))
        for text in run.warnings:
            self._warn(text)
        for _, results in itertools.groupby(run.results, lambda r: (table.subject(r), r.bytes)):
            self._add(list(results))
        self._end()

    def close(self) -> None:
        self._bar.erase()

    def _show(self, lines: Iterable[str]) -> None:
        self._bar.erase()
        print("".join(f"{line}\n" for line in lines), end="", flush=True)

    def _warn(self, text: str) -> None:
        self._run.warnings.append(text)
        self._bar.erase()
        print(f"pyc10d bench: warning: {text}", file=sys.stderr, flush=True)

    def _begin(self, run: Run) -> None:
        self._run = run
        self._show(table.preamble(run))

    def _add(self, results: list[Result]) -> None:
        if not self._table or table.subject(self._table[0]) != table.subject(results[0]):
            self._show([*table.foot(self._table), *table.head(self._run, results)])
            self._table = []
        self._table += results
        self._run.results.extend(results)
        self._show(table.rows(self._run, results))

    def _end(self) -> None:
        self._show(table.foot(self._table))
        if self._arguments.json:
            record.save_json(self._run, self._arguments.json)
        if self._arguments.csv:
            record.save_csv(self._run, self._arguments.csv)
        if self._arguments.plot:
            from pyc10d.cli.bench import plot  # matplotlib is an extra

            plot.save(self._run, self._arguments.plot)
