"""The ways into a job. Chooses the rendezvous from the arguments and the launcher."""

import contextlib
import os
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pyc10d._net import addresses, keys, settings
from pyc10d._net.endpoints import Endpoint, TcpEndpoint, UnixEndpoint
from pyc10d.rendezvous import (
    client,
    launcher,
    mpi,
    protocol,
    server,
    standing,
    store_adapters,
    via_store,
)
from pyc10d.rendezvous.join import Job, choose_transport, join
from pyc10d.rendezvous.launcher import SRUN, Launch
from pyc10d.rendezvous.protocol import Message, Rendezvous
from pyc10d.rendezvous.store_adapters import FileAdapter, ObjectAdapter, StoreAdapter, TorchAdapter

_FORMS = "'env://', 'tcp://HOST:PORT' (an IPv6 address in brackets) or 'file:///ABSOLUTE/PATH'"
_NUMBERS = ("rank", "world_size")
_IGNORED = ("use_libuv",)  # chooses between two servers of torch's


@dataclass(frozen=True)
class _Url:
    master: tuple[str, int] | None
    path: str | None
    numbers: dict[str, int]

    def merged(self, name: str, argument: int | None) -> int | None:
        value = self.numbers.get(name, argument)
        if argument not in (None, value):
            raise ValueError(f"{name} is {argument}, but {value} in init_method; give it once")
        return value


def _numbers(query: str) -> dict[str, int]:
    numbers = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name in _IGNORED:
            continue
        if name not in _NUMBERS or name in numbers or not value.strip().isdecimal():
            raise ValueError(
                f"init_method may end as in '?rank=0&world_size=2', but has '{name}={value}'"
            )
        numbers[name] = int(value)
    return numbers


def _parse_url(init_method: object) -> _Url:
    if not isinstance(init_method, str | None):
        raise TypeError(f"init_method must be a URL such as 'env://', not {init_method!r}")
    malformed = ValueError(f"init_method must be {_FORMS}, not {init_method!r}")
    try:
        parts = urlsplit("env://" if init_method is None else init_method.strip(), "", False)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise malformed from None
    if parts.scheme == "env" and not parts.netloc:
        return _Url(None, None, _numbers(parts.query))
    if parts.scheme == "tcp" and host and port:
        return _Url((host, port), None, _numbers(parts.query))
    if parts.scheme == "file" and host in (None, "localhost") and parts.path.startswith("/"):
        return _Url(None, unquote(parts.path), _numbers(parts.query))
    raise malformed


def _at_endpoint(endpoint: Endpoint, own: Message, timeout_s: float) -> Rendezvous:
    start = server.serve_at_endpoint if own["rank"] == 0 else client.connect_to_endpoint
    return start(endpoint, own, timeout_s)


def _at_master(endpoint: TcpEndpoint, own: Message, timeout_s: float) -> Rendezvous:
    if not store_adapters.is_held_by_torch(endpoint.port):
        return _at_endpoint(endpoint, own, timeout_s)
    with contextlib.closing(TorchAdapter(endpoint, timeout_s)) as adapter:
        return via_store.rendezvous(adapter, own, timeout_s)


def _needs_mpi(launch: Launch, host: str | None, port: int | None) -> bool:
    if not (launch.is_mpi and host and port):
        return launch.is_mpi
    # Programs often set MASTER_ADDR to localhost, which cannot serve several hosts.
    return addresses.is_loopback(host) and launch.local_size is not None and mpi.is_installed()


def _master_host() -> str | None:
    host = settings.text("MASTER_ADDR")
    return host and (host.removeprefix("[").removesuffix("]") or host)


def _by_environment(launch: Launch, own: Message, timeout_s: float) -> Rendezvous:
    # A launcher's tasks may each start a job of their own. As in torch, the port names the job.
    port_name = (settings.text("MASTER_PORT") or "").lstrip("+0") or "unset"
    if launch.job is not None and launch.is_on_one_host:
        return _at_endpoint(UnixEndpoint(f"{launch.job}/{port_name}"), own, timeout_s)
    host, port = _master_host(), settings.port("MASTER_PORT")
    if _needs_mpi(launch, host, port):
        return mpi.rendezvous(
            mpi.world(launch.launcher, launch.size), own | {"master_port": port_name}, timeout_s
        )
    job = None
    if launch.launcher == SRUN:
        job = launch.job if port is None else None  # two jobs may derive the same port
        host, port = host or launcher.slurm_master_host(), port or launcher.slurm_master_port()
    if not host or port is None:
        raise ValueError(
            f"rank {launch.rank} of {launch.size} does not know where to meet the others. Set "
            "MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, or start the "
            "job with `pyc10d run`, mpirun, torchrun or srun."
        )
    return _at_master(TcpEndpoint(host, port, launch.is_on_one_host, job), own, timeout_s)


def _open_rendezvous(
    launch: Launch, adapter: StoreAdapter | None, master: tuple[str, int] | None, timeout_s: float
) -> Rendezvous:
    own = protocol.hello(launch.rank, launch.size)
    if adapter is not None:
        return via_store.rendezvous(adapter, own, timeout_s)
    if master is not None:
        return _at_master(TcpEndpoint(*master, launch.is_on_one_host), own, timeout_s)
    return _by_environment(launch, own, timeout_s)


def connect(
    init_method: object, store: Any, rank: object, size: object, timeout_s: float, transport: object
) -> Job:
    """Checks init_process_group's arguments, and meets the other ranks."""
    url, chosen = _parse_url(init_method), choose_transport(transport)
    adapter: StoreAdapter | None = None
    if store is not None:
        if init_method is not None:
            raise ValueError("init_method and store each say where to meet; give only one")
        adapter = ObjectAdapter(store)
    elif url.path is not None:
        adapter = FileAdapter(url.path)
    launch = launcher.resolve(
        url.merged("rank", launcher.argument("rank", rank)),
        url.merged("world_size", launcher.argument("world_size", size)),
    )
    job = join(
        launch.rank,
        launch.size,
        chosen,
        lambda: _open_rendezvous(launch, adapter, url.master, timeout_s),
    )
    host = url.master[0] if url.master else _master_host()
    if adapter or launch.is_on_one_host or not host or addresses.is_loopback(host):
        return job
    return replace(job, master_host=host)


def standing_place(
    init_method: object, rank: object, size: object, timeout_s: float
) -> tuple[standing.Place, int] | None:
    """Where to join, and as which rank, if there is a rank but no world size from any source."""
    url = _parse_url(init_method)
    own = url.merged("rank", launcher.argument("rank", rank))
    own = settings.number("RANK") if own is None else own
    sizes = (
        url.merged("world_size", launcher.argument("world_size", size)),
        settings.text("WORLD_SIZE"),
    )
    if own is None or sizes != (None, None) or launcher.detect() is not None:
        return None
    if own < 0:
        raise ValueError(f"the rank must be 0 or more, not {own}")
    if url.path is not None:
        return standing.at_file(url.path), own
    host, port = url.master or (_master_host(), settings.port("MASTER_PORT"))
    if not host or port is None:
        raise ValueError(
            f"rank {own} does not know where to meet the others. Set MASTER_ADDR to rank 0's host "
            "and MASTER_PORT to a free port there, or give an init_method."
        )
    return standing.at_master(TcpEndpoint(host, port), own, timeout_s), own


def connect_for_torch(store: Any, rank: int, size: int, timeout_s: float) -> Job:
    """Unless it was given a key, this takes one from torch's store, and is then as open as that.

    So the job must never serve RPC or the object calls, which unpickle.
    """
    key = keys.from_variable() or store.compare_set("pyc10d/key", "", os.urandom(32).hex())
    own, adapter = protocol.hello(rank, size), ObjectAdapter(store)
    return join(
        rank,
        size,
        choose_transport(None),
        lambda: via_store.rendezvous(adapter, own, timeout_s, key),
    )


def connect_mpi(comm: Any, timeout_s: float, transport: object) -> Job:
    """Meets the ranks of an mpi4py communicator, which all make this call."""
    chosen = choose_transport(transport)
    mpi.check_communicator(comm)
    if (launch := launcher.of_mpirun()) is not None:
        mpi.check_matches(launch.launcher, launch.size)
    mpi.end_job_if_this_rank_fails()
    rank, size = comm.Get_rank(), comm.Get_size()
    own = protocol.hello(rank, size)
    return join(rank, size, chosen, lambda: mpi.rendezvous(comm, own, timeout_s))
