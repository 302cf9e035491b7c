"""What PYC10D_TRACE writes, and what `pyc10d trace` makes of it."""

import collections
import itertools
import json
import os
import shutil
import time

import numpy as np
import pytest

import pyc10d
from pyc10d.cli import main
from support.jobs import attempt, await_file, die, run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "traces"


@pytest.fixture
def traced(folder):
    return {"env": {"PYC10D_TRACE": folder}}


@pytest.fixture
def explain(folder, capsys):
    def command(*words, status=0):
        assert main(["trace", str(folder), *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return command


def file_of(folder, rank):
    (path,) = folder.glob(f"*-rank{rank}.json")
    return path


def meet(rank, size):
    pyc10d.barrier()


def test_a_healthy_job_is_written_at_exit(folder, traced, explain):
    def job(rank, size):
        for _ in range(70):
            pyc10d.destroy_process_group(pyc10d.new_group())
        pyc10d.all_gather_object([None] * size, "x" * rank)

    run(job, 2, **traced)
    content = json.loads(file_of(folder, 1).read_text())
    assert (content["version"], content["rank"], content["world_size"]) == (1, 1, 2)
    assert len(content["groups"]) == 64
    assert "all_gather" in content["groups"][0]["calls"][-1]["text"]
    output = explain()
    assert "First disagreement: none" in output
    assert "Errors: none" in output
    assert explain() == output  # its own timeline is no foreign file


def test_a_mismatch_in_a_subgroup_is_written_at_the_failure(traced, explain):
    def job(rank, size):
        pair = pyc10d.new_group([1, 2])
        if rank:
            with pytest.raises(pyc10d.MismatchError):
                pyc10d.all_reduce(np.ones(rank), group=pair)
            os._exit(0)

    attempt(job, 3, **traced)
    output = explain()
    assert "(ranks 1-2)\n  rank 1: all_reduce(op=SUM, dtype=float64, count=1)\n" in output
    assert "  rank 2: all_reduce(op=SUM, dtype=float64, count=2)\n" in output
    assert "MismatchError on rank" in output


def test_a_call_never_reached(traced, explain):
    def job(rank, size):
        pyc10d.barrier()
        if rank == 0:
            pyc10d.all_reduce(np.ones(1))

    attempt(job, 2, **traced)
    output = explain()
    assert "First disagreement: call 2 " in output
    assert "rank 1: never reached it, and stopped after call 1, barrier()" in output


def test_the_slowest_rank(tmp_path, traced, explain):
    def job(rank, size):
        if rank == 1:
            await_file(tmp_path / "0")
            await_file(tmp_path / "2")
            time.sleep(0.5)
        work = pyc10d.barrier(async_op=True)
        (tmp_path / str(rank)).touch()
        work.wait()

    run(job, 3, **traced)
    assert "Slowest rank: rank 1 " in explain()


def test_after_a_shrink(traced, explain):
    def job(rank, size):
        if rank == 0:
            die()
        with pytest.raises(pyc10d.PeerLostError):
            pyc10d.barrier()
        pyc10d.shrink_group()
        pyc10d.all_reduce(np.ones(rank))

    attempt(job, 3, **traced)
    output = explain()
    assert "No file from rank 0\n" in output
    assert "rank 2 (rank 1 after the shrink): all_reduce(op=SUM, dtype=float64, count=2)" in output
    assert output.index("PeerLostError on") < output.index("MismatchError on")


def test_overlapping_transfers_get_tracks_of_their_own(tmp_path, traced, explain):
    def job(rank, size):
        works = [pyc10d.irecv(np.ones(2), 0, tag=tag) for tag in range(3)] if rank else []
        pyc10d.barrier()
        works = works or [pyc10d.isend(np.ones(2), 1, tag=tag) for tag in range(3)]
        for work in works:
            work.wait()

    run(job, 2, **traced)
    explain("--timeline", tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    tracks = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
    names = collections.Counter(event["name"] for event in events)
    assert [names[name] for name in ("send", "recv", "barrier", "process_name")] == [3, 3, 2, 2]
    assert names["thread_name"] == len(tracks)
    for track in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(track))
    assert "--timeline FILE" in explain("--timeline", tmp_path / "no/out.json", status=1)


def test_a_disagreement_older_than_the_records(folder, traced, explain):
    run(meet, 2, **traced)
    content = json.loads(file_of(folder, 1).read_text())
    calls = content["groups"][0]["calls"]
    calls[:] = [calls[1] | {"history": "0"}]
    file_of(folder, 1).write_text(json.dumps(content))
    assert "First disagreement: before call 1 " in explain()


def test_several_jobs(folder, traced, explain):
    run(meet, 1, **traced)
    first = file_of(folder, 0).name[:16]
    run(meet, 2, **traced)
    output = explain()
    assert "holds 2 jobs; showing the latest" in output
    assert ": 2 ranks\n" in output
    assert f"Job {first}: 1 rank\n" in explain("--job", first[:12])
    assert "matches 0 jobs" in explain("--job", "z", status=1)


def test_bad_files_are_named(folder, traced, explain):
    run(meet, 2, **traced)
    text = file_of(folder, 1).read_text()
    file_of(folder, 1).write_text(text[:100])
    (folder / "odd.json").write_text(json.dumps(json.loads(text) | {"groups": [3]}))
    (folder / "list.json").write_text("[]")
    (folder / "draft.partial").write_text("{")
    output = explain()
    for words in (
        "rank1.json: it is damaged or cut short",
        "odd.json: it is damaged",
        "list.json: it is not a pyc10d trace",
        "draft.partial: its rank had not finished",
        "No file from rank 1",
    ):
        assert words in output
    (folder / "new.json").write_text(json.dumps({"format": "pyc10d trace", "version": 2}))
    assert "upgrade pyc10d" in explain(status=1)


def test_a_missing_or_empty_folder(folder, explain):
    assert "cannot read the folder" in explain(status=1)
    folder.mkdir()
    assert "there are no traces" in explain(status=1)


def test_an_unwritable_folder_is_refused_at_the_start(folder, traced):
    folder.touch()
    (outcome,) = attempt(meet, 1, **traced)
    assert isinstance(outcome.error, ValueError)
    assert "PYC10D_TRACE must name a folder that can be written" in str(outcome.error)


def test_losing_the_folder_does_not_fail_the_job(folder, traced):
    def job(rank, size):
        shutil.rmtree(folder)
        pyc10d.destroy_process_group()

    run(job, 1, **traced)
