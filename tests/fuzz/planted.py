"""Parsers with a fault each, which any change to their seed sets off."""

from checkpace import InputError
from tests.fuzz.campaign import target

SEED = b"seed"
planted = target(lambda: [SEED])


@planted
def crash(path):
    return {SEED: "read"}[path.read_bytes()]


@planted
def hang(path):
    while path.read_bytes() != SEED:
        pass


@planted
def allocation(path):
    size = 0 if path.read_bytes() == SEED else 300 * 2**20
    return len(b"x" * size)


@planted
def refusal(path):
    if path.read_bytes() != SEED:
        raise InputError("It is not the seed.")
