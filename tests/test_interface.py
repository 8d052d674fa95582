"""Everything public is frozen: interface.txt may only grow."""

import pkgutil

import pytest

import checkpace
from tests.package import interface
from tests.package.interface import SNAPSHOT, broken, function_lines, record, recorded


@pytest.fixture(scope="module")
def current():
    return set(interface.current())


def test_nothing_public_was_removed_or_changed(current):
    lost = broken(recorded(SNAPSHOT), current)
    assert not lost, "\n".join(["Someone relies on these:", *lost])


def test_everything_public_is_recorded(current):
    new = sorted(current - set(recorded(SNAPSHOT)))
    assert not new, "\n".join(["If these are to be public, run: make interface", *new])


def test_only_force_drops_a_line(tmp_path):
    record(path := tmp_path / "interface.txt", ["old"], force=True)
    record(path, ["new", "old"])
    with pytest.raises(SystemExit, match="old"):
        record(path, ["new"])
    assert recorded(path) == ["new", "old"]
    record(path, ["new"], force=True)
    assert recorded(path) == ["new"]


def test_a_signature_loses_a_line_only_when_a_caller_would_break():
    def first(a: int, b: int, *, c: int = 1) -> None: ...
    def optional(a: int, b: int, *, d: int = 1, c: int = 1) -> None: ...
    def required(a: int, b: int, *, c: int = 1, d: int) -> None: ...
    def reordered(b: int, a: int, *, c: int = 1) -> None: ...
    def new_default(a: int, b: int, *, c: int = 2) -> None: ...
    def new_type(a: str, b: int, *, c: int = 1) -> None: ...
    def wider(a: int | None, b: int, *, c: int | str = 1) -> None: ...
    def removed(a: int, b: int) -> None: ...

    before = function_lines("f", first)
    later = optional, required, reordered, new_default, new_type, wider, removed
    harmless = [each for each in later if not broken(before, function_lines("f", each))]
    assert harmless == [optional, wider]


def test_a_key_may_gain_only_a_named_value():
    before = ["<plan>.model: 'a' | 'b'"]
    assert not broken(before, ["<plan>.model: 'a' | 'b' | 'c'"])
    assert broken(before, ["<plan>.model: 'a' | 'b' | None"]) == before
    assert broken(before, ["<plan>.model: 'a'"]) == before


def test_every_module_beside_the_public_ones_is_private():
    found = {each.name for each in pkgutil.iter_modules(checkpace.__path__)}
    assert {name for name in found if not name.startswith("_")} == {"integrations"}
