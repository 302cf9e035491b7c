"""Rendezvous through a store, which strangers may read and earlier jobs may have written to.

Rank 0 publishes its address. A rank that cannot reach it writes a request, and rank 0 answers every
request by publishing again, with a TCP port if the request was signed with the job's key. A stale
address leads nowhere and nobody answers for it, so ranks just wait for the next. Nothing has to
count restarts, on which the agents of one torchrun job can disagree.
"""

import contextlib
import hmac
import json
import os
import socket
import time
from typing import NamedTuple

from pyc10d._net import keys
from pyc10d.errors import AuthenticationError, DistError
from pyc10d.rendezvous import client, protocol, server
from pyc10d.rendezvous.protocol import Message, Rendezvous
from pyc10d.rendezvous.store_adapters import StoreAdapter

ADDRESS, _REQUEST = "address", "request"
_RIVAL_S = 3.0


class _Entry(NamedTuple):
    content: Message
    is_authentic: bool


class SignedStore:
    def __init__(self, store: StoreAdapter, job_key: bytes) -> None:
        self.store, self.job_key = store, job_key

    def _sign(self, name: str, body: bytes) -> bytes:
        return hmac.digest(self.job_key, f"{name} ".encode() + body, "sha256").hex().encode()

    def publish(self, name: str, content: Message) -> None:
        """No two entries are equal, so a reader can tell that the writer is alive."""
        body = json.dumps(content | {"nonce": os.urandom(8).hex()}).encode()
        self.store.write(name, self._sign(name, body) + b" " + body)

    def read(self, name: str) -> _Entry | None:
        signature, _, body = self.store.read(name).partition(b" ")
        try:
            content = json.loads(body)
        except (ValueError, RecursionError):
            return None
        if not (isinstance(content, dict) and isinstance(content.get("id"), str)):
            return None
        return _Entry(content, hmac.compare_digest(signature, self._sign(name, body)))


class _Publisher:
    def __init__(self, entries: SignedStore, own: Message) -> None:
        self._entries, self._own = entries, own
        self._listeners = server.Listeners(entries.job_key, own["label"])
        self._id = self._listeners.address["id"]
        self._answered: _Entry | None = None

    def serve(self, timeout_s: float) -> Rendezvous:
        listeners, store = self._listeners, self._entries.store
        try:
            self._entries.publish(ADDRESS, listeners.address)
        except BaseException:
            listeners.authenticator.close(keeping=set())
            raise
        try:
            return server.Server(
                store,
                listeners.authenticator,
                listeners.key,
                self._own,
                timeout_s,
                time.monotonic() + timeout_s,
                self._poll_store,
            )
        finally:
            store.erase(ADDRESS)
            store.erase(_REQUEST)

    def _poll_store(self) -> None:
        published = self._entries.read(ADDRESS)
        if published and published.is_authentic and published.content["id"] != self._id:
            self._report_rival(published.content)
        request = self._entries.read(_REQUEST)
        is_new = request and request.content["id"] == self._id and request != self._answered
        if request and is_new:
            self._answered = request
            if request.is_authentic:
                self._listeners.open_to_other_hosts()
            else:
                self._listeners.authenticator.denied += 1
        # An earlier job's rank 0 may have erased the address on its way out.
        if is_new or published is None:
            self._entries.publish(ADDRESS, self._listeners.address)

    def _report_rival(self, rival: Message) -> None:
        """Connects to the other rank 0, so that the ranks that went there are told too."""
        with contextlib.suppress(DistError):
            _Subscriber(self._entries).connect(self._own, _RIVAL_S).close()
        raise protocol.claimed_twice(0, rival["label"], self._own["label"])


class _Subscriber:
    def __init__(self, entries: SignedStore) -> None:
        self._entries = entries
        self._requested_for: _Entry | None = None

    def connect(self, own: Message, timeout_s: float) -> Rendezvous:
        deadline = time.monotonic() + timeout_s
        connection, key = client.keep_trying(
            lambda: self._dial(deadline), self._entries.store, deadline
        )
        return client.Client(connection, key, own, timeout_s, deadline)

    def _dial(self, deadline: float) -> tuple[socket.socket, bytes]:
        entry, job_key = self._entries.read(ADDRESS), self._entries.job_key
        if entry is None:
            raise ConnectionError("it has left no address there")
        content = entry.content
        if entry.is_authentic and ("port" in content or client.is_near(content)):
            return client.dial(content, job_key, deadline), protocol.key_of(content, job_key)
        if entry != self._requested_for:
            is_answer = self._requested_for and self._requested_for.content["id"] == content["id"]
            if is_answer and not entry.is_authentic:
                raise AuthenticationError(
                    f"rank 0 at {self._entries.store} has another key than this process, or "
                    f"belongs to another job. {keys.REMEDY}",
                    [0],
                )
            self._entries.publish(_REQUEST, {"id": content["id"]})
            self._requested_for = entry
        elif (request := self._entries.read(_REQUEST)) and request.content["id"] != content["id"]:
            # A rank that had read an earlier job's address has written over this one's request.
            self._entries.publish(_REQUEST, {"id": content["id"]})
        raise ConnectionError("the entry there is an earlier job's")


def rendezvous(
    store: StoreAdapter, own: Message, timeout_s: float, key: bytes | None = None
) -> Rendezvous:
    entries = SignedStore(store, key or keys.from_variable() or keys.from_user_file())
    if own["rank"] == 0:
        return _Publisher(entries, own).serve(timeout_s)
    return _Subscriber(entries).connect(own, timeout_s)
