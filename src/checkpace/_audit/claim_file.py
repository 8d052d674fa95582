"""Read a claim file. A person typed it, so each error names its line and the remedy."""

import re
from collections import Counter
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from checkpace._audit.arithmetic import check_ratio, closest_pair
from checkpace._audit.claim_schema import ClaimFile, ClaimTable, ItemTable, states_something
from checkpace._audit.figures import parameters_in
from checkpace._core import toml
from checkpace._core.documents.audit import (
    CheckedRatio,
    Claim,
    ClaimedOverhead,
    Evidence,
    Form,
    Item,
    Items,
    Names,
    Row,
    Setup,
)
from checkpace._core.errors import InputError, quote

_HEADING_OR_KEY = re.compile(
    r"""\[\[?\s*(?P<heading>[\w."' -]{1,80}?)\s*\]|(?P<key>[\w."' -]{1,80}?)\s*="""
)
_HOW_TO_WRITE = {
    "items": 'Write [items.storage], and under it evidence = "the line that states it"',
    "pairs": 'Write it like pairs = [["564 s", "57 s"]]',
    **{key: f"Begin each with [[{key}]]" for key in ("rows", "ratios", "overheads")},
    **{key: f"Write [{key}] on a line of its own" for key in ("setup", "asserted")},
}

_KeyPath = tuple[str | int, ...]
"""A path leads to a value, as ("rows", 0, "time") does."""


class _KeyLines:
    """Find the line of each key, which tomllib does not keep."""

    def __init__(self, text: str, path: str) -> None:
        self._path = path
        self._lines: dict[str, int] = {}
        table = ""
        times_seen = Counter[str]()
        for number, line in enumerate(text.split("\n"), 1):
            match = _HEADING_OR_KEY.match(" ".join(line.split()))
            if not match:
                continue
            parts = (match["heading"] or match["key"]).split(".")
            name = ".".join(map(_normalize_key, parts))
            if match["heading"]:
                table = f"{name}.{times_seen[name]}" if "[[" in match[0] else name
                times_seen[name] += 1
                self._lines.setdefault(name, number)
                self._lines.setdefault(table, number)
            else:
                self._lines.setdefault(f"{table}.{name}".lstrip("."), number)

    def line(self, *key_path: str | int) -> int:
        """Return the line of the key, or else that of the nearest table around it."""
        for length in range(len(key_path), 0, -1):
            if line := self._lines.get(".".join(map(str, key_path[:length]))):
                return line
        return 1

    def error(self, key_path: _KeyPath, problem: str) -> InputError:
        key = ".".join(part[:40] for part in key_path if isinstance(part, str))
        return InputError(f"{self._path}, line {self.line(*key_path)}: {key} {problem}.")


def from_claim_file(text: str, path: str) -> Claim:
    """Parse and validate a claim file, and check its ratios."""
    lines = _KeyLines(text, path)
    typed = _validate(_parse_toml(text, path), lines)
    rows = tuple(_rows(typed, lines))
    items = _items(typed, lines)
    ratios = [*_ratios_of_rows(typed, lines), *_other_ratios(typed, lines)]
    has_evidence = any(item.evidence for _, item in items)
    return Claim(
        file=path,
        read_as="claim",
        name=typed.name or PurePath(path).name,
        source=typed.source,
        machine_read=typed.machine_read,
        has_benchmark=bool(rows or ratios or typed.overheads or has_evidence),
        items=items,
        ratios=tuple(sorted(ratios, key=lambda ratio: ratio.line)),
        setup=_setup(typed),
        rows=rows,
        overheads=tuple(_overheads(typed, lines)),
        asserted=Names(**dict(typed.asserted)),
        worse=typed.worse,
        notes=typed.notes,
    )


def _normalize_key(key: str) -> str:
    return re.sub("[ -]", "_", key.strip("\"' ").lower())


def _parse_toml(text: str, path: str) -> Any:
    try:
        return _tidy(toml.loads(text))
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply for a claim file. Flatten it.") from None
    except ValueError as error:
        if re.search("overwrite|twice", str(error)):
            remedy = "Give each key once"
        else:
            remedy = 'Put each value in straight quotes, like time = "57 s"'
        raise InputError(f"{path}: is not TOML: {error}. {remedy}.") from None


def _tidy(value: Any) -> Any:
    """Normalize the keys, and drop the fields that were left empty, which means "not stated"."""
    if isinstance(value, list):
        return [entry for entry in map(_tidy, value) if entry not in ("", {})]
    if isinstance(value, dict):
        fields = {_normalize_key(key): _tidy(field) for key, field in value.items()}
        if len(fields) < len(value):
            repeated, _ = Counter(map(_normalize_key, value)).most_common(1)[0]
            raise ValueError(f"{quote(repeated)} is there twice")
        return {key: field for key, field in fields.items() if field != ""}
    return value.strip() if isinstance(value, str) else value


def _validate(parsed: Any, lines: _KeyLines) -> ClaimFile:
    try:
        return ClaimFile.model_validate(parsed)
    except ValidationError as error:
        cause = min(error.errors(), key=_priority)
    raise lines.error(cause["loc"], _describe(cause))


def _priority(error: ErrorDetails) -> tuple[bool, bool]:
    """Put a wrong version first, and a missing key last, since a misspelt one may be its cause."""
    return error["loc"] != ("version",), error["type"] == "missing"


def _describe(error: ErrorDetails) -> str:
    """Say what is wrong with a key, in words that follow its name."""
    key_path, kind = error["loc"], error["type"]
    if key_path == ("version",):
        if kind == "missing":
            return (
                "is missing. A claim file begins with version = 1. For a form to fill in: "
                "checkpace audit --write-claim claim.toml"
            )
        return f"is {quote(error['input'])}, and this checkpace reads 1. Upgrade checkpace"
    if kind == "missing":
        return "is missing. Add it"
    if kind == "extra_forbidden":
        known = {key for table in ClaimTable.__subclasses__() for key in table.model_fields}
        return _describe_unknown_key(str(key_path[-1]), known)
    how_to_write = _HOW_TO_WRITE.get("pairs" if "pairs" in key_path else str(key_path[0]))
    if how_to_write and kind in ("tuple_type", "model_type", "dict_type"):
        return f"has another shape. {how_to_write}"
    if kind == "value_error":
        return error["msg"].removeprefix("Value error, ")
    return f"is {quote(error['input'])}. {error['msg']}"


def _describe_unknown_key(key: str, known: set[str]) -> str:
    if key in known:
        return "belongs under another heading. See the form from --write-claim"
    if similar := get_close_matches(key[:40], known, 1):
        return f"is not a key here. Write {similar[0]}, or remove it"
    return "is not a key here. Move or remove it"


def _setup(typed: ClaimFile) -> Setup:
    fields = dict(typed.setup)
    if bandwidth := fields.pop("storage_bandwidth"):
        fields["storage_bytes_per_s"] = bandwidth.value
    if not fields["models"]:
        fields["models"] = tuple(dict.fromkeys(row.model for row in typed.rows if row.model))
    return Setup(**fields)


def _rows(typed: ClaimFile, lines: _KeyLines) -> Iterator[Row]:
    for index, row in enumerate(typed.rows):
        yield Row(
            line=lines.line("rows", index),
            clock=row.clock,
            time_s=row.time.value,
            baseline_s=row.baseline.value if row.baseline else None,
            lag_s=row.lag.value if row.lag else None,
            system=row.system,
            model=row.model,
            parameters=row.parameters,
            bytes=row.size.value if row.size else None,
        )


def _overheads(typed: ClaimFile, lines: _KeyLines) -> Iterator[ClaimedOverhead]:
    for index, overhead in enumerate(typed.overheads):
        yield ClaimedOverhead(
            line=lines.line("overheads", index),
            claimed=overhead.claimed.text,
            workload=overhead.workload,
            hardware=overhead.hardware,
            window=overhead.window,
        )


def _items(typed: ClaimFile, lines: _KeyLines) -> Items:
    for key in typed.items:
        if key not in Items.model_fields:
            raise lines.error(("items", key), _describe_unknown_key(key, set(Items.model_fields)))
    # In a machine-read file, an item with no evidence was not stated of the runs that were timed.
    implied = {} if typed.machine_read else _implied_items(typed, lines)
    items = {}
    for key in Items.model_fields:
        table = typed.items.get(key, ItemTable())
        if key in implied and not table.status and not table.evidence:
            items[key] = implied[key]
        else:
            items[key] = _typed_item(key, table, typed.setup.runs, lines)
    return Items(**items)


def _typed_item(key: str, table: ItemTable, runs: int | None, lines: _KeyLines) -> Item:
    """Make an item from its table. A status that was left empty follows from the evidence."""
    lacks = table.lacks
    if not lacks and key == "runs" and runs == 1:
        lacks = "a spread"
    if table.status:
        status = table.status
    elif any(map(states_something, table.evidence)):
        status = "partial" if lacks else "disclosed"
    else:
        status = "missing"
    if status == "missing":
        return Item(status="missing")
    if not table.evidence:
        problem = f'is {status}, with no evidence. Add evidence = "the line that states it"'
        raise lines.error(("items", key), problem)
    line = lines.line("items", key, "evidence")
    return Item(
        status=status,
        evidence=tuple(Evidence(line=line, text=text) for text in table.evidence),
        lacks=lacks if status == "partial" else None,
    )


def _implied_items(typed: ClaimFile, lines: _KeyLines) -> dict[str, Item]:
    """Return the items that the rows and the setup state, so that nobody must type them twice."""
    items: dict[str, Item] = {}

    def add(key: str, key_path: _KeyPath, value: object, lacks: str | None = None) -> None:
        # The first statement stands, unless it is partial and this one is complete.
        is_better = key not in items or (items[key].lacks and not lacks)
        if value and is_better:
            items[key] = Item(
                status="partial" if lacks else "disclosed",
                evidence=(Evidence(line=lines.line(*key_path), text=str(value)),),
                lacks=lacks,
            )

    setup = typed.setup
    for index, row in enumerate(typed.rows):
        has_count = row.parameters or parameters_in(row.model or "")
        lacks = None if has_count else "its parameter count"
        add("model", ("rows", index, "model"), row.model, lacks)
        if row.size:
            add("checkpoint_size", ("rows", index, "size"), row.size.text)
    for model in setup.models:
        lacks = None if parameters_in(model) else "its parameter count"
        add("model", ("setup", "models"), model, lacks)
    lacks = None if setup.accelerators else "their count"
    add("hardware", ("setup", "hardware"), ", ".join(setup.hardware), lacks)
    add("engine", ("setup", "engines"), ", ".join(setup.engines), "its version or configuration")
    add("clocks", ("setup", "stops"), setup.stops, "the event that starts each clock")
    add("baseline", ("setup", "baseline"), setup.baseline, "its hardware")
    add("storage", ("setup", "storage"), ", ".join(setup.storage))
    add("runs", ("setup", "runs"), setup.runs, "their spread")
    return items


def _ratios_of_rows(typed: ClaimFile, lines: _KeyLines) -> Iterator[CheckedRatio]:
    """Check each row's `claimed` against its own two times."""
    for index, row in enumerate(typed.rows):
        claimed = row.claimed
        if not claimed:
            continue
        pair = (row.baseline, row.time) if row.baseline else None
        if pair and claimed.percent:
            # From 12 s to 3 s is "75% less time" to some, and "300% faster" to others.
            pair = closest_pair(claimed, [pair[::-1], pair], "change")
        line = lines.line("rows", index, "claimed")
        yield check_ratio(line, claimed, [pair] if pair else [], claimed.usual_form)


def _other_ratios(typed: ClaimFile, lines: _KeyLines) -> Iterator[CheckedRatio]:
    """Check each of the `[[ratios]]` against its pairs."""
    for index, ratio in enumerate(typed.ratios):
        if any(above.dimension != below.dimension for above, below in ratio.pairs):
            raise lines.error(("ratios", index, "pairs"), "mixes units. Give two of one kind")
        form: Form
        if ratio.claimed.percent:
            form = "share" if ratio.share else "change"
        else:
            form = "mean" if ratio.mean else "multiple"
        line = lines.line("ratios", index, "claimed")
        yield check_ratio(line, ratio.claimed, ratio.pairs, form, searched=ratio.searched)
