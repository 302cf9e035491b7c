"""An agent learns which lever pays best, while observers on other workers pull them.

    pyc10d run -n 3 examples/agent_and_observers.py

The agent holds references to its observers, and hands them one to itself. They call back for each
choice, and to report each reward.
"""

import threading

import numpy as np

import pyc10d
from pyc10d import rpc
from pyc10d.futures import wait_all

CHANCES = (0.2, 0.5, 0.8, 0.4)
EPISODES, PULLS = 5, 100


class Observer:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(rpc.get_worker_info().id)

    def run_episode(self, agent: "rpc.RRef[Agent]") -> float:
        rewards = 0
        for _ in range(PULLS):
            lever = agent.rpc_sync().choose()
            has_paid = bool(self._rng.random() < CHANCES[lever])
            agent.rpc_sync().learn(lever, has_paid)
            rewards += has_paid
        return rewards / PULLS


class Agent:
    """Chooses by Thompson sampling. Its methods run on several threads at once."""

    def __init__(self) -> None:
        self._rng, self._lock = np.random.default_rng(0), threading.Lock()
        self.losses_and_wins = np.ones((2, len(CHANCES)))

    def choose(self) -> int:
        with self._lock:
            losses, wins = self.losses_and_wins
            return int(np.argmax(self._rng.beta(wins, losses)))

    def learn(self, lever: int, has_paid: bool) -> None:
        with self._lock:
            self.losses_and_wins[int(has_paid), lever] += 1


def main() -> None:
    pyc10d.init_process_group()
    rank, size = pyc10d.get_rank(), pyc10d.get_world_size()
    if size < 2:
        raise SystemExit("this needs an agent and an observer: start it with pyc10d run -n 3")
    rpc.init_rpc(f"observer{rank}" if rank else "agent")
    if rank == 0:
        agent = rpc.RRef(Agent())
        observers = [rpc.remote(worker, Observer) for worker in range(1, size)]
        for episode in range(1, EPISODES + 1):
            rewards = wait_all([observer.rpc_async().run_episode(agent) for observer in observers])
            print(f"episode {episode}: mean reward {np.mean(rewards):.2f}")
        print(f"best lever {np.argmax(agent.local_value().losses_and_wins.sum(axis=0))}")
    rpc.shutdown()


if __name__ == "__main__":
    main()
