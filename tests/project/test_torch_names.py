"""What torch.distributed has and pyc10d lacks is just what the manual's table says."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import pyc10d
from support.jobs import launch, values_of
from support.torch_ranks import use_torch

pytestmark = pytest.mark.torch

PACKAGES = ["", "rpc", "rpc.functions", "autograd", "optim", "nn", "nn.functional"]
# Ours have some attributes on their instances only, where torch's classes have properties.
ARGUMENTS = {"ProcessGroup": (None, 0), "WorkerInfo": ("w", 0)}
HOMES = ("torch.distributed", "torch._C._distributed", "torch.futures")


def public(owner):
    return {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}


def is_torchs_own(value):
    """Not a module, nor something that a module has imported from elsewhere."""
    home = getattr(value, "__module__", None) or ""
    return not inspect.ismodule(value) and home.startswith(HOMES)


def missing_members(name, theirs, ours):
    if name in ARGUMENTS or name.endswith("Options"):
        ours = ours(*ARGUMENTS.get(name, ()))
    members = public(theirs)
    # The members of a nested enum stand and fall with it.
    nested = tuple(each for each in members.values() if inspect.isclass(each))
    names = {key for key, each in members.items() if not isinstance(each, nested)}
    return {key for key in names - set(dir(ours)) if not hasattr(ours, key)}


def missing_names(_):
    found, top = set(), public(importlib.import_module("torch.distributed"))
    pairs = [
        (f"{each}.".lstrip("."), f"torch.distributed.{each}", f"pyc10d.{each}") for each in PACKAGES
    ]
    for prefix, *modules in [*pairs, ("futures.", "torch.futures", "pyc10d.futures")]:
        theirs, ours = (importlib.import_module(each.rstrip(".")) for each in modules)
        for name, value in public(theirs).items():
            if not is_torchs_own(value) or (prefix and top.get(name) is value):
                continue
            own = getattr(ours, name, None)
            if own is None or (inspect.isfunction(value) and not callable(own)):
                found.add(prefix + name)
            elif inspect.isclass(value):
                found |= {f"{prefix}{name}.{each}" for each in missing_members(name, value, own)}
    return found, importlib.import_module("torch").__version__


def test_the_manual_lists_all_that_is_missing(monkeypatch):
    use_torch(monkeypatch)
    ((missing, version),) = values_of(launch(missing_names, 1))
    if not version.startswith("2.13."):
        pytest.skip("the table is for the version of torch that CI runs")
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    table = page.partition("### What is left out")[2].partition("\n## ")[0]
    first_column = "".join(re.findall(r"^\|(.*?)\|", table, re.M))
    assert missing == set(re.findall(r"`(.*?)`", first_column))


def test_our_methods_take_torchs_options(monkeypatch):
    def body(rank):
        import torch
        import torch.distributed as dist

        pyc10d.init_process_group()
        reducing, rooted = dist.AllreduceOptions(), dist.BroadcastOptions()
        reducing.reduceOp, rooted.rootRank = dist.ReduceOp.MIN, 1
        x, y = torch.tensor([rank + 5]), torch.tensor([rank + 5])
        pyc10d.group.WORLD.allreduce([x], reducing).wait()
        pyc10d.group.WORLD.broadcast([y], rooted).wait()
        return x.item(), y.item()

    use_torch(monkeypatch)
    assert values_of(launch(body, 2)) == [(5, 6)] * 2
