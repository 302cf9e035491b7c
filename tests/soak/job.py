"""The processes of one trial, and what they have reported."""

import contextlib
import os
import threading
import uuid
from multiprocessing.connection import wait

from soak import member
from support import jobs

# Starting a process polls all the others, which two threads must not do at once.
_processes_lock = threading.Lock()


class Job:
    def __init__(self, plan, network):
        self.events, self.pids = [], {}
        self._pipes, self._processes = {}, []
        self._plan, self._network, self._name = plan, network, uuid.uuid4().hex

    def start(self, rank):
        """In the order of their numbers. Those past the plan's size are newcomers."""
        plan, name = self._plan, self._name
        host, variables = None, jobs.launcher_variables(rank, plan.size, name)
        if plan.layout:
            host, master = self._network[plan.layout[rank]], self._network[plan.layout[0]]
            variables = {"RANK": rank, "WORLD_SIZE": plan.size}
            variables |= {"MASTER_ADDR": master.name, "MASTER_PORT": 29500}
        variables = (variables if rank < plan.size else {}) | {"PYC10D_JOB_KEY": name}
        environment = dict(os.environ) | {key: str(value) for key, value in variables.items()}
        self._pipes[rank], theirs = jobs._context.Pipe()
        process = jobs._context.Process(
            target=member.main, args=(plan, rank, host, environment, theirs)
        )
        with _processes_lock, theirs:
            process.start()
        self._processes.append(process)
        self.pids[rank] = process.pid

    def order(self, rank, order):
        with contextlib.suppress(KeyError, OSError):  # its end will be heard of
            self._pipes[rank].send(order)

    def hear(self, timeout_s):
        """Returns the new events, and the ranks whose processes have just ended."""
        news, ended, ready = [], [], wait(self._pipes.values(), max(timeout_s, 0))
        for rank, pipe in list(self._pipes.items()):
            try:
                if pipe in ready:
                    news.append(pipe.recv())
            except (EOFError, ConnectionResetError):
                self._pipes.pop(rank).close()
                ended.append(rank)
        self.events += news
        return news, ended

    def exit_status(self, rank):
        wait([self._processes[rank].sentinel], jobs.PATIENCE_S)
        with _processes_lock:
            return self._processes[rank].exitcode

    def close(self):
        with _processes_lock:
            for process in self._processes:
                if process.is_alive():
                    process.kill()
        for process in self._processes:
            wait([process.sentinel])
            with _processes_lock:
                process.join()
                process.close()
        for pipe in self._pipes.values():
            pipe.close()
