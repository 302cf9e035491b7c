import copy
import pickle

import numpy as np
import pytest

from pyc10d import ReduceOp

MEMBERS = list(ReduceOp.__members__.values())


@pytest.mark.parametrize("op", MEMBERS, ids=repr)
def test_a_member_is_an_instance_and_keeps_its_identity(op):
    assert type(op) is ReduceOp and type(ReduceOp) is type
    assert isinstance(op, ReduceOp.RedOpType) and getattr(ReduceOp.RedOpType, op.name) is op
    pickled = [pickle.loads(pickle.dumps(op, n)) for n in range(pickle.HIGHEST_PROTOCOL + 1)]
    for same in (ReduceOp(op), ReduceOp(int(op)), copy.copy(op), copy.deepcopy(op), *pickled):
        assert same is op
    assert str(op) == repr(op) == f"{op}" == f"ReduceOp.{op.name}"
    assert op.is_data_parallel


def test_members_are_distinct_and_have_torchs_values():
    assert len(set(MEMBERS)) == 9
    assert [op.name for op in sorted(MEMBERS, key=int)] == [
        *("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
    ]
    assert ReduceOp.SUM != 0 and ReduceOp.SUM != "ReduceOp.SUM" and ReduceOp.SUM


def test_match_statement():
    def describe(op):
        match op:
            case ReduceOp.SUM:
                return "sum"
            case ReduceOp(name="PREMUL_SUM", factor=factor):
                return factor
            case ReduceOp():
                return "other"

    assert list(map(describe, (ReduceOp.SUM, ReduceOp.PREMUL_SUM(2), ReduceOp.MAX))) == [
        "sum",
        2.0,
        "other",
    ]


def test_a_factor_is_part_of_the_value():
    half = ReduceOp.PREMUL_SUM(0.5)
    assert type(half) is ReduceOp and half.op is ReduceOp.PREMUL_SUM
    for same in (
        ReduceOp.PREMUL_SUM(np.array([0.5])),
        pickle.loads(pickle.dumps(half)),
        copy.copy(half),
    ):
        assert same == half and hash(same) == hash(half)
    assert half not in (ReduceOp.PREMUL_SUM(2), ReduceOp.PREMUL_SUM, ReduceOp.SUM)
    assert repr(half) == "ReduceOp.PREMUL_SUM(0.5)"


def test_ops_are_immutable():
    with pytest.raises(AttributeError):
        ReduceOp.SUM.value = 3
    with pytest.raises(AttributeError):
        del ReduceOp.SUM.name


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: ReduceOp("sum"), TypeError, "ReduceOp.SUM"),
        (lambda: ReduceOp(9), ValueError, "ReduceOp.SUM"),
        (lambda: ReduceOp.SUM(2), TypeError, "PREMUL_SUM"),
        (lambda: ReduceOp.PREMUL_SUM("2"), TypeError, "real number"),
        (lambda: ReduceOp.PREMUL_SUM(1j), TypeError, "real number"),
    ],
)
def test_bad_ops_are_explained(make, kind, words):
    with pytest.raises(kind, match=words):
        make()
