"""The facts on which claims are compared, and the names that no run stands behind."""

import re
from collections.abc import Iterable

from checkpace._audit.reading import machine, method, names
from checkpace._audit.reading.clocks import stop_events
from checkpace._audit.reading.names import key, pattern
from checkpace._audit.reading.statements import Hit, Statements
from checkpace._core.documents.audit import Capture, Names, Purpose, Row, Setup

_MOST_NAMES = 30
_TRAINING = pattern(
    r"training|optimizer|fsdp|megatron|deepspeed|lightning|goodput|gradient|fine-?tun|torch.save"
)
_SERVING = pattern(
    r"inference|serv(?:e|es|ing|er|erless)\b|vllm|sglang|cold[ -]start|first token|ttft|replica"
    r"|model load|load(?:s|ing)? (?:the )?(?:model|weight)"
)
_SYSTEM = pattern(
    r"criu|cuda.checkpoint|system.level|process(?:'s)? (?:image|state|tree|memory)|cuda contexts?"
    r"|(?:memory|gpu|container|process|vm) (?:snapshot|checkpoint)|gvisor|transparent\w{0,2} checkp"
    r"|(?:whole|entire|running|full) (?:\w{1,10} )?(?:process|container)"
    r"|(?:cpu|host) and gpu (?:sta|mem)"
)
_APPLICATION = pattern(
    r"application.level|state.dict|\w{0,4}safetensors|tensorizer|torch[.-](?:save|load)|dcp\b|orbax"
    r"|fsdp|optimizer state|save_checkpoint|lightning|megatron|deepspeed"
)
_LOADING = pattern(r"(?:model|weight)s? load|load(?:s|ing)? (?:the )?(?:model|weight)")
_DECLARED = pattern(r"(?:is|are|capture:?|scope:?) (?:an? )?(system|application).level")
_LISTED = re.compile(r"[\w ]{2,25}: |.{0,200}[a-zA-Z] v?\d{1,2}\.\d")
_ON_WORSE = pattern(r"worse|slower|regressions|we los[et]")
_WORSE = pattern(r"(?:was|were|is|are|ran|runs?|came out) (?:[\w.%]{1,10} ){0,2}(?:slower|worse)")


def setup(page: Statements, rows: list[Row], baseline: str | None) -> tuple[Setup, Names]:
    purpose, scope = _purpose(page), _capture(page)
    models, other_models = _timed(page, names.MODEL, [each.model for each in rows if each.model])
    hardware, other_hardware = _timed(page, names.ACCELERATOR, [])
    engines, other_engines = _timed(page, names.ENGINE, [])
    processors = (e.match[0] for rule in (names.INSTANCE, names.CPU) for e in page.find(rule))
    storage = machine.storage_names(page, [baseline or ""])
    stops, baseline_stops = stop_events(page)
    saves = {"training": "the training state", "serving": "the weights"}.get(purpose or "")
    found = Setup(
        purpose=purpose,
        capture=scope,
        saves=scope and ("the whole process" if scope == "system-level" else saves),
        models=models,
        hardware=hardware or _once(processors),
        accelerators=machine.accelerators(page),
        engines=engines,
        stops=stops,
        baseline=baseline,
        baseline_stops=baseline_stops,
        storage=tuple(storage),
        storage_bytes_per_s=machine.bandwidth(page, len(storage)),
        runs=method.run_count(page),
    )
    return found, Names(hardware=other_hardware, engines=other_engines, models=other_models)


def worse(page: Statements) -> tuple[str, ...]:
    prose = [each for each in page.scoped if each.sentence.kind != "heading"]
    listed = (each.text for each in prose if _ON_WORSE.search(each.sentence.section.title))
    said = (each.text for each in prose if _WORSE.search(each.text))
    ours = [each for each in listed if re.search(r"\d ?(?:[x%]|m?s\b)", each)] or (
        each for each in said if not re.search(r"(?i)cold|baseline|native|without", each)
    )
    return tuple(dict.fromkeys(" ".join(each.split()) for each in ours))[:3]


def _once(found: Iterable[str]) -> tuple[str, ...]:
    by_key: dict[str, str] = {}
    for each in found:
        by_key.setdefault(key(each), each)
    return tuple(by_key.values())[:_MOST_NAMES]


def _weight(page: Statements, rule: re.Pattern[str]) -> int:
    return sum(1 + 3 * each.in_scope for each in page.every if rule.search(each.told))


def _purpose(page: Statements) -> Purpose | None:
    training, serving = _weight(page, _TRAINING), _weight(page, _SERVING)
    return None if training == serving else "training" if training > serving else "serving"


def _capture(page: Statements) -> Capture | None:
    declared = {each.match[1].lower() for each in page.find(_DECLARED)}
    system, application = _weight(page, _SYSTEM), _weight(page, _APPLICATION)
    # A page about snapshots also speaks of the loading that they avoid.
    if declared == {"system"} or (not declared and system and 3 * system >= application):
        return "system-level"
    loads = _weight(page, _LOADING) > _weight(page, pattern("snapshot|restor"))
    return "application-level" if declared or application or loads else None


def _timed(
    page: Statements, rule: re.Pattern[str], rows: list[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names that a run stands behind, and the rest."""

    def is_timed(hit: Hit) -> bool:
        if rows:
            return hit.statement.result or hit.statement.tabulated
        listed = hit.statement.sentence.kind == "row" or _LISTED.match(hit.text)
        return bool(
            hit.of_a_run
            or listed
            or hit.statement.sentence.kind == "heading"
            or machine.GPU_COUNT.search(hit.text)
        )

    hits = list(page.find(rule))
    timed = _once([*rows, *(each.match[0] for each in hits if is_timed(each))])
    timed = timed or _once(each.match[0] for each in hits if each.statement is hits[0].statement)
    keys = list(map(key, timed))
    prose = (each.sentence.text for each in page.every if each.sentence.kind != "code")
    mentioned = _once(found[0] for text in prose for found in rule.finditer(text))
    if rule is names.ACCELERATOR:
        return timed, tuple(each for each in mentioned if key(each) not in keys)
    # "Llama" says nothing beside "Llama-3-8B".
    exact = (e for e in timed if e in rows or not any(key(e) in each != key(e) for each in keys))
    others = (e for e in mentioned if not any(key(e) in each or each in key(e) for each in keys))
    return tuple(exact), tuple(others)
