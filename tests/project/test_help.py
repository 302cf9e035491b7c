"""What `help` says of the main calls: their arguments, and examples that give what they show."""

import doctest
import importlib
import inspect
import re

import numpy as np

import pyc10d
from support.jobs import launch, values_of

MODULES = ["pyc10d", "pyc10d.rpc", "pyc10d.autograd", "pyc10d.parallel"]
MAIN_CALLS = """
    init_process_group new_group all_reduce reduce broadcast all_gather all_gather_into_tensor
    gather scatter reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single barrier
    all_gather_object gather_object broadcast_object_list scatter_object_list send recv sendrecv
"""


def examples():
    """By the name of the call."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for value in (getattr(module, name) for name in module.__all__):
            if callable(value) and ">>>" in (text := inspect.getdoc(value) or ""):
                found[f"{module.__name__}.{value.__name__}"] = text
    return found


def test_the_main_calls_describe_each_argument_their_errors_and_an_example():
    for name in MAIN_CALLS.split():
        call = getattr(pyc10d, name)
        text = inspect.getdoc(call)
        assert all(part in text for part in ("Args:", "Raises:", "Example:", ">>>")), name
        for parameter in inspect.signature(call).parameters:
            assert re.search(rf"^    {parameter}: |`{parameter}`", text, re.M), (name, parameter)


def test_the_examples_on_two_ranks():
    def body(rank):
        report = []
        for name, text in examples().items():
            makes_group = "init_process_group(" in text.partition(">>>")[2]
            needs_workers = '"worker1"' in text
            if not makes_group:
                pyc10d.init_process_group(timeout=60)
            if needs_workers:
                pyc10d.rpc.init_rpc(f"worker{rank}")
            names = {"np": np, "pyc10d": pyc10d}
            example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
            doctest.DocTestRunner(verbose=False).run(example, out=report.append)
            if needs_workers:
                pyc10d.rpc.shutdown()
            if pyc10d.is_initialized():
                pyc10d.destroy_process_group()
        assert not report, "".join(report)

    values_of(launch(body, 2))
