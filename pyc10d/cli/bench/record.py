"""A run's results, and their JSON and CSV files."""

import csv
import json
import math
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any, get_origin

from pyc10d.cli.bench.errors import RefusalError

FORMAT = "pyc10d-bench"
# Raised when a field goes or changes its meaning. Readers ignore fields that they do not know.
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    collective: str
    dtype: str | None
    op: str | None
    ranks: int
    bytes: int
    label: str
    library: str
    transport: str | None
    algorithm: str | None
    calls: int
    min_us: float
    p50_us: float
    p90_us: float
    p99_us: float
    mean_us: float
    algbw_gb_s: float
    busbw_gb_s: float


@dataclass(frozen=True)
class Run:
    date: str
    machine: dict[str, Any]
    versions: dict[str, str]
    libraries: dict[str, str]
    method: dict[str, Any]
    notes: list[str]
    results: list[Result]
    warnings: list[str]

    def remark_on(self, collective: str) -> str:
        variants = self.method.get("variants")
        return str(variants.get(collective, "")) if isinstance(variants, dict) else ""


def save_json(run: Run, path: Path) -> None:
    document = {"format": FORMAT, "format_version": FORMAT_VERSION} | asdict(run)
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def save_csv(run: Run, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["format_version", *(field.name for field in fields(Result))])
        writer.writerows([FORMAT_VERSION, *astuple(result)] for result in run.results)


def _values(shape: type[Run] | type[Result], source: object, where: str) -> dict[str, Any]:
    if not isinstance(source, dict):
        raise ValueError(f"{where} is not an object")
    for field in fields(shape):
        value: Any = source.get(field.name, ...)
        kind: Any = field.type
        if kind in (int, float):
            is_good = type(value) in (int, kind) and 0 <= value < math.inf
            is_good = is_good and (value > 0 or not field.name.endswith("_us"))
        else:
            origin = get_origin(kind)
            is_good = isinstance(value, origin if origin in (dict, list) else kind)
        if not is_good:
            raise ValueError(f"{where} has no valid {field.name!r}")
    return {field.name: source[field.name] for field in fields(shape)}


def _run_of(document: object) -> Run:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it does not have "format": "{FORMAT}"')
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"its format version is {version}, and this pyc10d reads {FORMAT_VERSION}")
    values = _values(Run, {"warnings": []} | document, "it")  # which older files lack
    values["results"] = [
        Result(**_values(Result, result, f"result {number}"))
        for number, result in enumerate(values["results"], 1)
    ]
    if not values["results"]:
        raise ValueError("it has no results")
    return Run(**values)


def load(path: Path) -> Run:
    try:
        # From bytes, json finds the encoding and skips a byte order mark.
        return _run_of(json.loads(path.read_bytes()))
    except OSError as error:
        reason = error.strerror
    except (json.JSONDecodeError, UnicodeError) as error:
        reason = f"it is not JSON ({error})"
    except ValueError as error:
        reason = str(error)
    raise RefusalError(f"cannot read {path}: {reason}. Give --from a file that --json wrote.")
