"""A rendezvous among the processes of a list of handles, which they have swapped by other means.

The first serves. Nothing listens until then: the socket's name and the port follow from the list
and a fresh id. Without PYC10D_JOB_KEY the key is in the handles, and the job is as open as those.
"""

import errno
import hashlib
import json
import os
import socket
import time
from collections.abc import Sequence

from pyc10d._net import addresses, endpoints, keys
from pyc10d._net.authenticate import Authenticator
from pyc10d._timeouts import backoff
from pyc10d.errors import DistNetworkError, DistTimeoutError
from pyc10d.rendezvous import client, launcher, protocol, server
from pyc10d.rendezvous.join import Job, choose_transport, host_hint, join
from pyc10d.rendezvous.protocol import Message, Rendezvous

_WHERE = "the first handle's process"
_PORT_PATIENCE_S = 5.0


def make() -> str:
    chosen = addresses.chosen_by_user()
    ips = [chosen] if chosen else addresses.of_this_host() or [addresses.loopback()]
    return json.dumps({"pyc10d": os.urandom(32).hex(), "host": host_hint(), "ips": ips})


def _read(handle: str) -> Message:
    try:
        content = json.loads(handle)
        return {name: content[name] for name in ("pyc10d", "host", "ips")}
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{handle!r} is not the handle of a pyc10d group") from None


def _listen(port: int) -> socket.socket:
    """Within PYC10D_PORT_RANGE, a process that has yet to leave its old group may have the port."""
    for _ in backoff(time.monotonic() + _PORT_PATIENCE_S):
        try:
            return endpoints.listen(addresses.chosen_by_user(), port)
        except OSError as problem:
            if problem.errno != errno.EADDRINUSE:
                raise
    raise DistNetworkError(f"port {port} is taken on rank 0's host; try again with a new id", [0])


def _open(address: Message, job_key: bytes, own: Message, timeout_s: float) -> Rendezvous:
    key, deadline = protocol.key_of(address, job_key), time.monotonic() + timeout_s
    if own["rank"]:
        connection = client.keep_trying(
            lambda: client.dial(address, job_key, deadline), _WHERE, deadline, size=own["size"]
        )
        return client.Client(connection, key, own, timeout_s, deadline)
    listener = endpoints.UnixEndpoint(address["id"]).listen()
    authenticator = Authenticator(listener, key, protocol.SERVICE)
    try:
        if "port" in address:
            authenticator.add_listener(_listen(address["port"]))
    except BaseException:
        authenticator.close(keeping=set())
        raise
    return server.Server(_WHERE, authenticator, key, own, timeout_s, deadline)


def check(own: str, handles: Sequence[str]) -> None:
    for handle in handles:
        _read(handle)
    if own not in handles or len(set(handles)) < len(handles):
        raise ValueError("handles must hold this process's own handle, and none twice")


def connect(own: str, handles: Sequence[str], fresh_id: int, timeout_s: float) -> Job:
    """Ranks follow the order of the handles."""
    listed, rank = list(map(_read, handles)), handles.index(own)
    digest = hashlib.sha256(repr((fresh_id, list(handles))).encode()).digest()
    first = listed[0]
    address: Message = {"id": digest.hex(), "label": _WHERE}
    if any((each["host"], each["ips"]) != (first["host"], first["ips"]) for each in listed):
        address |= {"ips": first["ips"], "port": launcher.derived_port(int.from_bytes(digest))}
    key = keys.from_variable() or first["pyc10d"].encode()
    hello = protocol.hello(rank, len(handles))
    size, transport = len(handles), choose_transport(None)
    try:
        return join(rank, size, transport, lambda: _open(address, key, hello, timeout_s))
    except DistTimeoutError as error:
        raise DistTimeoutError(
            f"{error} All must pass the same uuid, and the same handles in the same order.",
            error.ranks,
        ) from None
