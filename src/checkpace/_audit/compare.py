"""Whether several claims describe the same race."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import log
from typing import Any, NamedTuple

from checkpace._audit.reading.names import ACCELERATOR, key, parameters_in
from checkpace._core.documents.audit import Aspect, Audited, Clock, Ranked, Ranking, Row, Setup
from checkpace._core.wording import listing

_WORKLOADS = {
    "tiny": 918e3,
    "gpt2": 124e6,
    "llama-8b": 8e9,
    "llama-70b": 70e9,
    "llama-405b": 406e9,
    "llama-1t": 1.38e12,
}
_ENGINES = ("torch-save", "checkpace", "safetensors", "dcp", "dcp-async", "tensorizer", "orbax")
_IN_MEMORY = re.compile(r"(?i)tmpfs|\bd?ram(?:disk|fs)?\b|memory|/dev/shm")
_SIZES_DIFFER = 1.25


class _Rule(NamedTuple):
    values: Callable[[Setup], Sequence[str | None]]
    if_differs: str
    decides: bool = True
    """A difference rules a comparison out."""
    needed: bool = False
    """So does silence."""


_RULES = {
    "capture": _Rule(
        lambda s: [s.capture],
        "They capture at different levels, and so do different work",
        needed=True,
    ),
    "saves": _Rule(lambda s: [s.saves], "They save different things", decides=False),
    "purpose": _Rule(lambda s: [s.purpose], "One is about training and another about serving"),
    "models": _Rule(lambda s: s.models, "No model was timed in all of them", needed=True),
    "engines": _Rule(
        lambda s: s.engines, "The engines differ, and so does the work of a start", decides=False
    ),
    "hardware": _Rule(lambda s: s.hardware, "They ran on different hardware", needed=True),
    "accelerators": _Rule(
        lambda s: [str(s.accelerators or "")], "They ran on different numbers of accelerators"
    ),
    # Else a page would win by leaving out that its clock stops early.
    "clocks": _Rule(lambda s: [s.stops], "Their clocks stop on different events", needed=True),
    "baseline": _Rule(
        lambda s: [s.baseline],
        "Their baselines differ, so compare the times and not the multiples",
        decides=False,
    ),
    "storage": _Rule(
        lambda s: s.storage, "The storage differs, which may explain the whole gap", decides=False
    ),
}
_UNKNOWN = {
    "capture": "the capture scope",
    "saves": "what is saved",
    "purpose": "whether it is for training or serving",
    "accelerators": "the number of accelerators",
    "clocks": "where the clock stops",
}


def compare(claims: Sequence[Audited]) -> dict[str, Any]:
    """The fields of the comparison's document."""
    aspects = [_aspect(name, rule, claims) for name, rule in _RULES.items()]
    reasons = [f"{each.name} has no benchmark." for each in claims if not each.has_benchmark]
    caveats: list[str] = []
    for aspect in aspects if not reasons else ():
        rule = _RULES[aspect.name]
        silent = [e.name for e, value in zip(claims, aspect.values, strict=True) if not value]
        if aspect.agreement == "differs":
            (reasons if rule.decides else caveats).append(f"{rule.if_differs}.")
        elif silent and not (aspect.name == "accelerators" and _on_cpus(claims)):
            what = _UNKNOWN.get(aspect.name, f"the {aspect.name}")
            (reasons if rule.needed else caveats).append(
                f"Not stated in {listing(silent)}: {what}."
            )
    storages = (" ".join(each.setup.storage) for each in claims)
    if len({bool(_IN_MEMORY.search(each)) for each in storages if each}) > 1:
        reasons.append("One reads from memory, and another from storage.")
    cases = {} if reasons else _shared_cases(claims)
    if not (reasons or cases):
        reasons.append("They have no row for the same model and the same clock.")
    caveats += _doubts(claims, cases)
    verdict = "not_comparable" if reasons else "comparable" + "_with_caveats" * bool(caveats)
    return {
        "verdict": verdict,
        "reasons": reasons,
        "caveats": caveats,
        "aspects": aspects,
        "rankings": [_ranking(clock, rows) for (_, clock), rows in cases.items()],
        "commands": list(_commands(claims)) if reasons or caveats else [],
    }


def _on_cpus(claims: Sequence[Audited]) -> bool:
    return all(re.search(r"cores|EPYC|Xeon", " ".join(each.setup.hardware)) for each in claims)


def _chip(name: str) -> str:
    """Equal for "8x NVIDIA H100 80GB" and "H100"."""
    return key(found[0] if (found := ACCELERATOR.search(name)) else name)


def _aspect(name: str, rule: _Rule, claims: Sequence[Audited]) -> Aspect:
    values = [list(filter(None, rule.values(each.setup))) for each in claims]
    stated = [set(map(_chip if name == "hardware" else key, each)) for each in values if each]
    # With several kinds of hardware or storage on a page, it is not known which gave a row.
    overlap = name in ("models", "engines")
    differs = (
        not set.intersection(*stated) if overlap and stated else any(e != stated[0] for e in stated)
    )
    return Aspect(
        name=name,
        values=tuple(", ".join(each) or None for each in values),
        agreement="differs" if differs else "same" if all(values) else "unknown",
    )


Cases = dict[tuple[str, Clock], list[tuple[str, Row]]]


def _shared_cases(claims: Sequence[Audited]) -> Cases:
    cases: Cases = defaultdict(list)
    for claim in claims:
        only = claim.setup.models[0] if len(claim.setup.models) == 1 else None
        for row in claim.rows:
            if model := row.model or only:
                cases[key(model), row.clock].append(
                    (claim.file, row.model_copy(update={"model": model}))
                )
    files = {each.file for each in claims}
    return {case: rows for case, rows in cases.items() if {file for file, _ in rows} == files}


def _ranking(clock: Clock, rows: list[tuple[str, Row]]) -> Ranking:
    ranked = (Ranked(file=file, system=row.system, time_s=row.time_s) for file, row in rows)
    return Ranking(
        model=rows[0][1].model or "",
        clock=clock,
        fastest_first=tuple(sorted(ranked, key=lambda each: each.time_s)),
    )


def _doubts(claims: Sequence[Audited], cases: Cases) -> Iterator[str]:
    for rows in cases.values():
        sizes = [row.bytes for _, row in rows if row.bytes]
        if sizes and max(sizes) > _SIZES_DIFFER * min(sizes):
            yield f"The checkpoints of {rows[0][1].model} differ in size by over a quarter."
            break
    tests: dict[str, Callable[[Audited], object]] = {
        "No spread is given in {}, so a gap may be noise.": lambda e: (
            e.items.runs.status != "disclosed" or e.setup.runs == 1
        ),
        "A ratio in {} does not reproduce.": lambda e: any(
            r.verdict == "does_not_reproduce" for r in e.ratios
        ),
    }
    for text, holds in tests.items():
        if found := [each.name for each in claims if each.has_benchmark and holds(each)]:
            yield text.format(listing(found))


def _commands(claims: Sequence[Audited]) -> Iterator[str]:
    """With capitals for what the user must fill in. Nothing from a page enters a command."""

    def serves(setup: Setup) -> bool:
        return setup.purpose == "serving" if setup.purpose else setup.capture == "system-level"

    servers = sum(serves(each.setup) for each in claims)
    if servers:
        systems = "".join(f" --system SYSTEM_{n + 1}.toml" for n in range(servers))
        yield (
            "checkpace bench-serve --ready http://127.0.0.1:8000/health --request REQUEST.json "
            f"--request-url /v1/completions --storage FOLDER --runs 10{systems} -- SERVER_COMMAND"
        )
    if trainers := [each for each in claims if not serves(each.setup)]:
        engines = "".join(f" --engine {each}" for each in _engines(trainers))
        workload = _workload(trainers)
        yield f"checkpace bench --workload {workload} --storage FOLDER --runs 10{engines}"


def _workload(claims: Sequence[Audited]) -> str:
    """The nearest to the largest model that was timed."""
    counts = [row.parameters for each in claims for row in each.rows]
    counts += [parameters_in(name) for each in claims for name in each.setup.models]
    largest = max(filter(None, counts), default=_WORKLOADS["gpt2"])
    return min(_WORKLOADS, key=lambda name: abs(log(_WORKLOADS[name] / largest)))


def _engines(claims: Sequence[Audited]) -> list[str]:
    """Those that bench has, and a class to write for each claim that timed none of them."""
    found, unknown = [_ENGINES[0]], 0
    for claim in claims:
        timed = {key((row.system or "").partition(" on ")[0]) for row in claim.rows}
        known = [each for each in _ENGINES if key(each) in timed]
        unknown += not known
        found += known
    return [*dict.fromkeys(found), *(f"MODULE:CLASS_{n + 1}" for n in range(unknown))]
