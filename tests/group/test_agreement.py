"""The survivors' agreement, under seeded delays, deaths, false suspicions and partitions."""

import collections
import itertools
import random

import pytest

from pyc10d.group.agreement import Agreement, Note, Verdict, ranks_in


def play(seed, is_suspicious, sizes=(1, 7)):
    """Returns each rank's verdict, if it reached one, and the ranks that died."""
    rng = random.Random(seed)
    size = rng.randint(*sizes)
    ranks = [Agreement(rank, size) for rank in range(size)]
    wires = {pair: collections.deque() for pair in itertools.permutations(range(size), 2)}
    side = [rng.random() < 0.5 if is_suspicious and seed % 3 == 0 else True for _ in ranks]
    told, verdicts, dead = {}, {}, set()
    contacts = [set() for _ in ranks]
    for step in range(150 * size * size):
        own, other = rng.randrange(size), rng.randrange(size)
        is_stormy = step < 20 * size
        if own in dead:
            continue
        if is_stormy and rng.random() < 0.02:
            dead.add(own)
        elif own != other:
            agreement, wire = ranks[own], wires[other, own]
            if own not in verdicts:
                contacts[own] |= agreement.contacts() | ({other} if wire else set())
            if other not in contacts[own]:
                continue
            is_suspect = is_suspicious and is_stormy and rng.random() < 0.02
            is_accuser = agreement.is_accused_by(other) and rng.random() < 0.1
            if side[own] != side[other] or is_suspect or is_accuser:
                if own not in verdicts:
                    agreement.give_up(1 << other)
            elif own not in verdicts and wire:
                agreement.hear(other, Note.decode(wire.popleft()))
            elif own not in verdicts and other in dead:
                agreement.give_up(1 << other, have_ended=True)
            if told.get((own, other)) != agreement.note:
                told[own, other] = agreement.note
                wires[own, other].append(agreement.note.encode())
        if own not in verdicts and own not in dead and (verdict := ranks[own].decide()):
            verdicts[own] = verdict
        if len(verdicts.keys() | dead) == size:
            break
    return size, verdicts, dead


@pytest.mark.parametrize(("sizes", "count"), [((1, 7), 600), ((9, 20), 30)])
def test_with_certain_deaths_all_survivors_reach_one_verdict_that_keeps_them(sizes, count):
    for seed in range(count):
        size, verdicts, dead = play(seed, False, sizes)
        survivors = set(range(size)) - dead
        assert survivors <= verdicts.keys(), seed
        assert len({verdicts[rank] for rank in survivors}) <= 1, seed
        assert all(set(ranks_in(verdict.lost)) <= dead for verdict in verdicts.values()), seed


@pytest.mark.parametrize(("sizes", "count"), [((1, 7), 400), ((9, 12), 30)])
def test_suspicion_and_partition_never_leave_two_groups(sizes, count):
    formed = 0
    for seed in range(count):
        size, verdicts, dead = play(seed, True, sizes)
        groups = set()
        for rank, verdict in verdicts.items():
            members = set(range(size)) - set(ranks_in(verdict.lost))
            assert rank in members, seed
            if members - dead and all(verdicts.get(m) == verdict for m in members - dead):
                groups.add(verdict)
        assert len(groups) <= 1, seed
        formed += len(groups)
    assert formed > count / 5


@pytest.mark.parametrize(
    ("rank", "lost", "ended", "has_quorum"),
    [
        (0, 0b1100, 0, True),
        (2, 0b0011, 0, False),
        (2, 0b0011, 0b0001, True),
        (3, 0b0111, 0b0111, True),
        (3, 0b0111, 0b0011, False),
    ],
)
def test_quorum(rank, lost, ended, has_quorum):
    agreement = Agreement(rank, 4)
    agreement.give_up(lost)
    agreement.give_up(ended, have_ended=True)
    assert agreement.has_quorum() == has_quorum


def test_contacts_are_few_and_reach_past_any_run_of_lost_ranks():
    agreement = Agreement(0, 4096)
    assert len(agreement.contacts()) == 23
    agreement.give_up((1 << 3000) - 2)
    assert agreement.contacts() - Agreement(0, 4096).contacts() == {3000}


def test_a_rank_does_not_answer_an_accusation_with_its_own():
    accuser, accused = Agreement(0, 3), Agreement(1, 3)
    accuser.give_up(0b010)
    accused.hear(0, accuser.note)
    assert accused.is_accused_by(0) and accused.note.view == Verdict()


def test_a_rank_that_has_not_begun_seems_to_be_in_round_0():
    assert Note.decode(bytes(2000)) == Note(0, Verdict(), Verdict(), 0)


def test_announcing_a_verdict_is_no_vote_in_the_next_round():
    quick, slow = Agreement(0, 2), Agreement(1, 2)
    quick.hear(1, slow.note)
    slow.hear(0, quick.note)
    assert quick.decide() == slow.decide() == Verdict()
    quick.give_up()
    quick.hear(1, slow.note)
    assert quick.decide() is None and not quick.has_joined(1)
    slow.give_up(has_failed=True)
    quick.hear(1, slow.note)
    assert quick.decide() == Verdict(has_failed=True)
