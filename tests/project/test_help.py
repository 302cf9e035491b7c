"""What `help` says of the main calls: their arguments, and examples that give what they show."""

import doctest
import inspect
import pkgutil
import re

import numpy as np

import pyc10d
from support.jobs import launch, values_of

# The main calls, by the module or class that has them.
OWNERS = {
    "pyc10d": """
        init_process_group new_group all_reduce reduce broadcast all_gather all_gather_into_tensor
        gather scatter reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single barrier
        all_gather_object gather_object broadcast_object_list scatter_object_list send recv sendrecv
    """,
    "pyc10d:ProcessGroup": """
        all_reduce reduce broadcast all_gather all_gather_into_tensor gather scatter
        reduce_scatter_tensor all_to_all_single barrier send recv
    """,
    "pyc10d.rpc": "init_rpc rpc_sync rpc_async remote get_worker_info shutdown RRef",
    "pyc10d.rpc:RRef": "to_here",
    "pyc10d.autograd": "context backward get_gradients",
    "pyc10d.parallel": "average broadcast DataParallel DistributedSampler",
}
MAIN_CALLS = [(owner, name) for owner, names in OWNERS.items() for name in names.split()]


def examples():
    """By the name of the call, also for those that are not main ones."""
    found = {}
    for path in OWNERS:
        owner = pkgutil.resolve_name(path)
        for name in sorted(getattr(owner, "__all__", vars(owner))):
            value = getattr(owner, name)
            if callable(value) and ">>>" in (text := inspect.getdoc(value) or ""):
                found[f"{path}.{value.__name__}"] = text
    return found


def test_the_main_calls_describe_each_argument_their_errors_and_an_example():
    for owner, name in MAIN_CALLS:
        call = getattr(pkgutil.resolve_name(owner), name)
        text = inspect.getdoc(call)
        parameters = inspect.signature(call).parameters.keys() - {"self"}
        parts = ["Raises:", "Example:", ">>>"] + ["Args:"] * bool(parameters)
        assert all(part in text for part in parts), (owner, name)
        for each in parameters:
            assert re.search(rf"^    {each}: |`{each}`", text, re.M), (owner, name, each)


def test_the_examples_on_two_ranks():
    def body(rank):
        report = []
        for name, text in examples().items():
            code = text.partition(">>>")[2]
            makes_group = "init_process_group(" in code
            needs_workers = '"worker1"' in code
            if not makes_group:
                pyc10d.init_process_group(timeout=60)
            if needs_workers:
                pyc10d.rpc.init_rpc(f"worker{rank}")
            names = {"np": np, "pyc10d": pyc10d}
            if "On a `group`" in text:
                names["group"] = pyc10d.group.WORLD
            example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
            doctest.DocTestRunner(verbose=False).run(example, out=report.append)
            if needs_workers:
                pyc10d.rpc.shutdown()
            if pyc10d.is_initialized():
                pyc10d.destroy_process_group()
        assert not report, "".join(report)

    values_of(launch(body, 2))
