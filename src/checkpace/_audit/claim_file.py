"""Reading a claim file, which a person fills in."""

import re
from collections import Counter
from difflib import get_close_matches
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError

from checkpace._audit.arithmetic import computed, judged
from checkpace._audit.claim_fields import ClaimFile, ItemTable, Table, states
from checkpace._audit.reading.names import parameters_in
from checkpace._core import toml
from checkpace._core.documents import audit
from checkpace._core.documents.audit import Claim, Items
from checkpace._core.errors import InputError, quote

LARGEST_BYTES = 2**20
_PLACE = re.compile(r"""(?:\[\[?\s*([\w."' -]{1,80}?)\s*\]|([\w."' -]{1,80}?)\s*=)""")
_SHAPES = {
    "items": 'Write [items.storage], and under it evidence = "the line that states it"',
    "pairs": 'Write it like pairs = [["564 s", "57 s"]]',
    **{key: f"Begin each with [[{key}]]" for key in ("rows", "ratios", "overheads")},
    **{key: f"Write [{key}] on a line of its own" for key in ("setup", "asserted")},
}


class _Places:
    """The line of each key, which tomllib does not keep."""

    def __init__(self, text: str, path: str) -> None:
        self._path = path
        self._lines: dict[str, int] = {}
        table, seen = "", Counter[str]()
        for number, line in enumerate(text.split("\n"), 1):
            if not (found := _PLACE.match(" ".join(line.split()))):
                continue
            name = ".".join(_key(each) for each in (found[1] or found[2]).split("."))
            if found[1]:
                table = name + f".{seen[name]}" * ("[[" in found[0])
                seen[name] += 1
                self._lines.setdefault(name, number)
            self._lines.setdefault(table if found[1] else f"{table}.{name}".lstrip("."), number)

    def line(self, *place: object) -> int:
        outer = (".".join(map(str, place[:end])) for end in range(len(place), 0, -1))
        return next((self._lines[each] for each in outer if each in self._lines), 1)

    def error(self, place: tuple[object, ...], problem: str) -> InputError:
        key = ".".join(str(each)[:40] for each in place if isinstance(each, str))
        return InputError(f"{self._path}, line {self.line(*place)}: {key} {problem}.")


def _key(typed: str) -> str:
    return re.sub("[ -]", "_", typed.strip("\"' ").lower())


def from_claim_file(text: str, path: str) -> Claim:
    places = _Places(text, path)
    given = _validated(_parsed(text, path), places)
    rows = [
        audit.Row(
            line=places.line("rows", index),
            time_s=each.time.value,
            baseline_s=each.baseline.value if each.baseline else None,
            lag_s=each.lag.value if each.lag else None,
            bytes=each.size.value if each.size else None,
            **each.model_dump(include={"clock", "system", "model", "parameters"}),
        )
        for index, each in enumerate(given.rows)
    ]
    setup, bandwidth = dict(given.setup), given.setup.storage_bandwidth
    setup["models"] = setup["models"] or list(dict.fromkeys(e.model for e in rows if e.model))
    items, ratios = _items(given, places), _ratios(given, places)
    return Claim(
        file=path,
        read_as="claim",
        name=given.name or PurePath(path).name,
        source=given.source,
        machine_read=given.machine_read,
        has_benchmark=bool(rows or ratios or given.overheads or any(e.evidence for _, e in items)),
        items=items,
        ratios=tuple(sorted(ratios, key=lambda each: each.line)),
        setup=audit.Setup(**setup, storage_bytes_per_s=bandwidth.value if bandwidth else None),
        rows=tuple(rows),
        overheads=tuple(
            audit.Overhead(
                line=places.line("overheads", n),
                claimed=each.claimed.text,
                **each.model_dump(exclude={"claimed"}),
            )
            for n, each in enumerate(given.overheads)
        ),
        asserted=audit.Names(**dict(given.asserted)),
        worse=given.worse,
        notes=given.notes,
    )


def _parsed(text: str, path: str) -> dict[str, Any]:
    try:
        found: dict[str, Any] = _without_blanks(toml.loads(text))
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply for a claim file. Flatten it.") from None
    except ValueError as error:
        twice = re.search("overwrite|twice", str(error))
        remedy = 'Put each value in straight quotes, like time = "57 s"'
        raise InputError(
            f"{path}: is not TOML: {error}. {'Give each key once' if twice else remedy}."
        ) from None
    return found


def _without_blanks(value: Any) -> Any:
    """A field that is left empty is not stated. Keys may be in either case."""
    if isinstance(value, list):
        return [each for each in map(_without_blanks, value) if each not in ("", {})]
    if isinstance(value, dict):
        kept = {_key(key): _without_blanks(each) for key, each in value.items()}
        if len(kept) < len(value):
            ((twice, _),) = Counter(map(_key, value)).most_common(1)
            raise ValueError(f"{quote(twice)} is there twice")
        return {key: each for key, each in kept.items() if each != ""}
    return value.strip() if isinstance(value, str) else value


def _validated(table: dict[str, Any], places: _Places) -> ClaimFile:
    try:
        return ClaimFile.model_validate(table)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the first is the cause.
        first = min(
            error.errors(), key=lambda e: (e["loc"] != ("version",), e["type"] == "missing")
        )
    place, problem = first["loc"], first["msg"].removeprefix("Value error, ")
    if place == ("version",) and first["type"] == "missing":
        problem = "is missing. A claim file begins with version = 1. For a form to fill in: "
        problem += "checkpace audit --write-claim claim.toml"
    elif place == ("version",):
        problem = f"is {quote(first['input'])}, and this checkpace reads 1. Upgrade checkpace"
    elif first["type"] == "extra_forbidden":
        known = {key for each in Table.__subclasses__() for key in each.model_fields}
        problem = _unknown(str(place[-1]), known)
    elif first["type"] in ("tuple_type", "model_type", "dict_type") and (
        shape := _SHAPES.get("pairs" if "pairs" in place else str(place[0]))
    ):
        problem = f"has another shape. {shape}"
    elif first["type"] == "missing":
        problem = "is missing. Add it"
    elif first["type"] != "value_error":
        problem = f"is {quote(first['input'])}. {problem}"
    raise places.error(place, problem)


def _unknown(key: str, known: set[str]) -> str:
    if key in known:
        return "belongs under another heading. See the form from --write-claim"
    near = get_close_matches(key[:40], known, 1)
    return "is not a key here. " + (
        f"Write {near[0]}, or remove it" if near else "Move or remove it"
    )


def _items(given: ClaimFile, places: _Places) -> Items:
    for key in given.items.keys() - Items.model_fields.keys():
        raise places.error(("items", key), _unknown(key, set(Items.model_fields)))
    # What rules found has its evidence already, or else was not stated of these runs.
    items, implied = {}, {} if given.machine_read else _implied(given, places)
    for key in Items.model_fields:
        item = given.items.get(key, ItemTable())
        if key in implied and not (item.status or item.evidence):
            items[key] = implied[key]
            continue
        stated = any(states(each) for each in item.evidence)
        lacks = item.lacks or ("a spread" if key == "runs" and given.setup.runs == 1 else None)
        status = item.status or (("partial" if lacks else "disclosed") if stated else "missing")
        if status != "missing" and not item.evidence:
            problem = f'is {status}, with no evidence. Add evidence = "the line that states it"'
            raise places.error(("items", key), problem)
        line = places.line("items", key, "evidence")
        evidence = tuple(audit.Evidence(line=line, text=each) for each in item.evidence)
        items[key] = audit.Item(
            status=status,
            evidence=evidence * (status != "missing"),
            lacks=lacks if status == "partial" else None,
        )
    return Items(**items)


def _implied(given: ClaimFile, places: _Places) -> dict[str, audit.Item]:
    """The items that the rows and the setup state, so that nobody must type them twice."""
    found: dict[str, audit.Item] = {}

    def add(key: str, place: tuple[object, ...], text: object, lacks: str | None = None) -> None:
        if text and (key not in found or (found[key].lacks and not lacks)):
            evidence = (audit.Evidence(line=places.line(*place), text=str(text)),)
            status: audit.Status = "partial" if lacks else "disclosed"
            found[key] = audit.Item(status=status, evidence=evidence, lacks=lacks)

    setup = given.setup
    for index, row in enumerate(given.rows):
        count = None if row.parameters or parameters_in(row.model or "") else "its parameter count"
        add("model", ("rows", index, "model"), row.model, count)
        add("checkpoint_size", ("rows", index, "size"), row.size and row.size.text)
    for name in setup.models:
        count = None if parameters_in(name) else "its parameter count"
        add("model", ("setup", "models"), name, count)
    count = None if setup.accelerators else "their count"
    add("hardware", ("setup", "hardware"), ", ".join(setup.hardware), count)
    add("engine", ("setup", "engines"), ", ".join(setup.engines), "its version or configuration")
    add("clocks", ("setup", "stops"), setup.stops, "the event that starts each clock")
    add("baseline", ("setup", "baseline"), setup.baseline, "its hardware")
    add("storage", ("setup", "storage"), ", ".join(setup.storage))
    add("runs", ("setup", "runs"), setup.runs, "their spread")
    return found


def _ratios(given: ClaimFile, places: _Places) -> list[audit.Ratio]:
    found = []
    for index, row in enumerate(given.rows):
        if claimed := row.claimed:
            pairs = [(row.baseline, row.time)] if row.baseline else []
            if claimed.percent and pairs:
                # From 12 s to 3 s is "75% less time" to some, and "300% faster" to others.
                ways = (pairs[0][::-1], pairs[0])
                pairs = [min(ways, key=lambda e: abs(computed(e, "change") - claimed.value))]
            line = places.line("rows", index, "claimed")
            found.append(judged(line, claimed, pairs, "change" if claimed.percent else "multiple"))
    for index, each in enumerate(given.ratios):
        if any(above.dimension != below.dimension for above, below in each.pairs):
            raise places.error(("ratios", index, "pairs"), "mixes units. Give two of one kind")
        form: audit.Form = "share" if each.share else "change"
        form = form if each.claimed.percent else "mean" if each.mean else "multiple"
        line = places.line("ratios", index, "claimed")
        found.append(judged(line, each.claimed, each.pairs, form, searched=each.searched))
    return found
