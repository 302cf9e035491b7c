"""torch.distributed on the "pyc10d" backend. The ranks' side is in in_torch/."""

import importlib
import signal

import pytest

from support.jobs import launch, values_of
from support.torch_ranks import use_torch

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def with_torch(monkeypatch):
    use_torch(monkeypatch)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def call(module, function, *arguments):
    return getattr(importlib.import_module(f"in_torch.{module}"), function)(*arguments)


def run_checks(module, size, transport="auto"):
    def checks(rank):
        call("lifetime", "start")
        names = vars(importlib.import_module(f"in_torch.{module}"))
        for name in [name for name in names if name.startswith("check_")]:
            call(module, name, rank, size)

    values_of(launch(checks, size, {"PYC10D_TRANSPORT": transport}))


def test_calls(transport):
    run_checks("calls", 3, transport)


def test_training_matches_one_process():
    run_checks("training", 2)


@pytest.mark.parametrize(
    ("module", "function", "size"),
    [
        ("lifetime", "mix_backends", 3),
        ("lifetime", "start_again_on_one_store", 2),
        ("lifetime", "keep_apart_from_our_own_api", 2),
        ("lifetime", "take_the_key_from_the_store_last", 2),
        ("lifetime", "progress_without_python", 2),
        ("lifetime", "replace_gloo", 2),
        ("lifetime", "meet_in_a_store", 2),
        ("lifetime", "connect_two_jobs", 2),
        ("lifetime", "meet_another_version", 1),
        ("failures", "time_out", 2),
        ("failures", "count_a_refused_call", 2),
    ],
)
def test_job(module, function, size, tmp_path):
    values_of(launch(lambda rank: call(module, function, rank, tmp_path), size))


PLACES = [
    "call",
    "future",
    "functional",
    "ddp",
    "unused",
    "fp16",
    "power_sgd",
    "join",
    "sparse",
    "fsdp",
]


@pytest.mark.parametrize("place", PLACES)
def test_a_mismatch_raises(place):
    told = values_of(launch(lambda rank: call("failures", "fail", rank, place, "mismatch"), 2))
    for kind, message in told:
        assert "12345" in message and "rank 1" in message
        assert kind == "MismatchError" or place != "call"


@pytest.mark.parametrize("place", PLACES)
def test_a_death_raises(place):
    survivor, dead = launch(lambda rank: call("failures", "fail", rank, place, "death"), 2)
    ((kind, message),) = values_of([survivor])
    assert dead.exit_code == -signal.SIGKILL
    assert "rank 1" in message
    assert kind == "PeerLostError" or place != "call"
