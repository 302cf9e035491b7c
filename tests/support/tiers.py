"""Splits the tests into a quick tier that any machine can run, and the rest.

A marker only decides the tier. A test that lacks what it needs skips, through `jobs.require`.
"""

import collections

import pytest

# A test with any of these markers is outside the quick tier.
MARKERS = {
    "torch": "needs torch: .venv/bin/pip install torch",
    "jax": "needs JAX: .venv/bin/pip install jax flax optax equinox",
    "mpi": "needs mpirun, from Open MPI or MPICH",
    "namespaces": "makes network namespaces, which needs root, iproute2 and nftables",
    "slurm": "starts a Slurm cluster, which needs root, slurmctld, slurmd and munge",
    "installs": "builds and installs the package, which needs a package index",
    "slow": "takes seconds of CPU time or of waiting, or up to 5 GiB of memory",
}

_LEFT_OUT = pytest.StashKey[dict[str, int]]()


def pytest_addoption(parser):
    parser.addoption(
        "--tier",
        choices=["quick", "rest"],
        help=f"quick leaves out the tests marked {', '.join(MARKERS)}; rest runs only those",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_itemcollected(item):
    if "network" in item.fixturenames:
        item.add_marker("namespaces")


def _markers_of(item):
    return [name for name in MARKERS if item.get_closest_marker(name)]


# Last, so that what -m and -k have deselected is not counted.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (tier := config.getoption("tier")) is None:
        return
    quick = [item for item in items if not _markers_of(item)]
    rest = [item for item in items if _markers_of(item)]
    items[:], others = (quick, rest) if tier == "quick" else (rest, quick)
    config.hook.pytest_deselected(items=others)
    counts = dict(collections.Counter(name for item in others for name in _markers_of(item)))
    config.stash[_LEFT_OUT] = counts
    if hasattr(config, "workeroutput"):  # with -n, only the workers collect
        config.workeroutput["left_out"] = counts


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if counts := getattr(node, "workeroutput", {}).get("left_out"):
        node.config.stash[_LEFT_OUT] = counts


def pytest_terminal_summary(terminalreporter, config):
    if not (counts := config.stash.get(_LEFT_OUT, None)):
        return
    terminalreporter.section("left out of the quick tier")
    for name, meaning in MARKERS.items():
        if name in counts:
            terminalreporter.line(f"{counts[name]:4} marked {name:<10}  {meaning}")
    terminalreporter.line("`make test-rest` runs them, and `make test-all` runs both tiers.")
