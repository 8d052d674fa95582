"""A value of every plain kind. The stored sample holds them all, so none may be changed."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import types
import typing
import uuid

import numpy as np
import torch

SAMPLE_MODULE = "tests.store.test_values"
"""The module that the stored sample gives for the classes below."""


class Phase(enum.Enum):
    WARM = 1
    MAIN = (2, "b")


class Point(typing.NamedTuple):
    x: int
    y: list


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    best: float = float("inf")


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float


for kind in (Phase, Point, Progress, Settings):
    kind.__module__ = SAMPLE_MODULE

PLAIN = [
    float("nan"), float("-inf"), -0.0, 1.0, 10**5000, -(2**63), "\ud800é\0", b"\xff", 1 - 2j,
    bytearray(b"a"), range(1, 9, 2), (), {1, "a"}, frozenset({(1, 2)}), {"$": "tensor", "key": "x"},
    {None: 1, 2.5: 2, (1, ("a",)): 3, True: 4, Phase.WARM: 5}, collections.OrderedDict(b=1, a=2),
    collections.Counter({3: 2, 0: -1}), collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], maxlen=5), decimal.Decimal("0.10"), fractions.Fraction(1, 3),
    uuid.UUID(int=5), pathlib.Path("a/b"), datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.UTC),
    datetime.date(2026, 1, 2), datetime.timedelta(-1, 2, 3), torch.bfloat16, torch.device("cuda:1"),
    torch.Size([2, 3]), np.float32(0.1), np.float64(0.1), np.bool_(True), np.str_("é"), np.str_(""),
    np.arange(12, dtype=">i2").reshape(3, 4).T, np.array(["a", "bc"]), np.zeros((0, 2)),
    np.array(2.5), np.array(["2026-01-02"], "M8[D]"), np.broadcast_to(1, (2, 2)), Phase.MAIN,
    Point(1, [2]), Progress(3, 0.5), Settings(0.1), types.SimpleNamespace(a=1),
    argparse.Namespace(rate=0.1),
]  # fmt: skip
