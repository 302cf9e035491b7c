import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("in_torch", "support")
pytest_plugins = ["support.tiers"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("deep", derandomize=False, deadline=None, max_examples=6000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

_JOB_VARIABLES = ("PYC10D_", "MASTER_", "LOCAL_", "TORCHELASTIC_", "SLURM_", "PMI_")
_BINDING = "PYC10D_BINDING"  # make test-cffi sets it for the whole run


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch, tmp_path):
    """Tests see no launcher, and make their key file in a folder of their own."""
    for name in os.environ.keys() - {_BINDING}:
        if name.startswith(_JOB_VARIABLES) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYC10D_KEY_FILE", str(tmp_path / "keys" / "key"))


@pytest.fixture
def network(tmp_path):
    """Two hosts."""
    from support.hosts import Network  # after its asserts are registered for rewriting

    with Network(tmp_path) as hosts:
        yield hosts


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param
