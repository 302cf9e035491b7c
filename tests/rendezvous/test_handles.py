"""The rendezvous behind torch's _reconfigure, which needs no torch."""

import os

import numpy as np
import pytest

import pyc10d
from pyc10d.group import world
from pyc10d.rendezvous import handles
from support.jobs import PATIENCE_S, await_file, spawn, values_of


@pytest.mark.parametrize("spans_hosts", [False, True])
def test_ranks_follow_the_order_of_the_handles(spans_hosts, request, tmp_path):
    def body(name):
        os.environ.pop("PYC10D_JOB_KEY", None)
        (tmp_path / f"draft{name}").write_text(own := handles.make())
        (tmp_path / f"draft{name}").rename(tmp_path / str(name))

        def form(fresh_id, names, timeout_s=PATIENCE_S):
            for each in names:
                await_file(tmp_path / str(each))
            listed = [(tmp_path / str(each)).read_text() for each in names]
            group = world.found(
                lambda: handles.connect(own, listed, fresh_id, timeout_s), timeout_s
            )
            group.all_gather_into_tensor(found := np.empty(len(names), int), np.array([name]))
            pyc10d.destroy_process_group(group)
            return found.tolist()

        first = form(1, [2, 0, 1])
        with pytest.raises(pyc10d.DistTimeoutError, match="in the same order"):
            form(2, [name, (name + 1) % 3, (name + 2) % 3], timeout_s=0.2)
        return first, form(3, [0, 1] if name < 2 else [2])

    if spans_hosts:
        outcomes = request.getfixturevalue("network").spawn(body, [0, 1, 0])
    else:
        outcomes = spawn(body, 3)
    assert values_of(outcomes) == [([2, 0, 1], part) for part in ([0, 1], [0, 1], [2])]


def test_bad_lists_are_refused():
    own, other = handles.make(), handles.make()
    for listed in [other], [own, own], [own, "127.0.0.1:29500"], [own, "{}"]:
        with pytest.raises(ValueError, match="handle"):
            handles.check(own, listed)
