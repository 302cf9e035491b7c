"""torch's shrink_group and _reconfigure. The ranks' side is in in_torch/membership.py."""

import importlib
from importlib.metadata import version

import pytest

from support.jobs import launch, spawn, values_of
from support.torch_ranks import use_torch

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def with_torch(monkeypatch):
    use_torch(monkeypatch)


def in_torch():
    return importlib.import_module("in_torch.membership")


def test_shrink_group():
    outcomes = launch(lambda rank: in_torch().shrink(rank), 5)
    values_of([outcomes[rank] for rank in (1, 3, 4)])


def test_shrinking_a_subgroup_of_gloos_twice():
    values_of(launch(lambda rank: in_torch().shrink_beside_gloo(rank), 4))


@pytest.mark.parametrize("spans_hosts", [False, True])
def test_reconfigure(spans_hosts, request, tmp_path):
    if version("torch").startswith("2.13."):
        pytest.skip("torch has _reconfigure from 2.14")

    def body(name):
        in_torch().reconfigure(name, tmp_path)

    if spans_hosts:
        values_of(request.getfixturevalue("network").spawn(body, [0, 1, 0])[1:])
    else:
        values_of(spawn(body, 3)[1:])
