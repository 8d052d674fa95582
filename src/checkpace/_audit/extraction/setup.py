"""Find the facts on which claims are compared, and the caveats that a page itself gives."""

import re
from collections.abc import Iterable, Iterator, Sequence

from checkpace._audit.arithmetic import ClaimedRatio, ratios_in
from checkpace._audit.extraction import clocks, machine, method
from checkpace._audit.extraction.clauses import TESTED
from checkpace._audit.extraction.names import (
    ACCELERATOR,
    CPU,
    ENGINE,
    INSTANCE,
    MODEL,
    canonical,
    words,
)
from checkpace._audit.extraction.statements import Mention, Statements
from checkpace._core.documents.audit import Capture, ClaimedOverhead, Names, Purpose, Row, Setup

# The words that a page uses most tell its purpose and its capture level, unless it declares that.
_TRAINING = words(
    r"training|optimizer|fsdp|megatron|deepspeed|lightning|goodput|gradient|fine-?tun|torch.save"
)
_SERVING = words(
    r"inference|serv(?:e|es|ing|er|erless)\b|vllm|sglang|cold[ -]start|first token|ttft|replica"
    r"|model load|load(?:s|ing)? (?:the )?(?:model|weight)"
)
_SYSTEM_LEVEL = words(
    r"criu|cuda.checkpoint|system.level|process(?:'s)? (?:image|state|tree|memory)|cuda contexts?"
    r"|(?:memory|gpu|container|process|vm) (?:snapshot|checkpoint)|gvisor|transparent\w{0,2} checkp"
    r"|(?:whole|entire|running|full) (?:\w{1,10} )?(?:process|container)"
    r"|(?:cpu|host) and gpu (?:sta|mem)"
)
_APPLICATION_LEVEL = words(
    r"application.level|state.dict|\w{0,4}safetensors|tensorizer|torch[.-](?:save|load)|dcp\b|orbax"
    r"|fsdp|optimizer state|save_checkpoint|lightning|megatron|deepspeed"
)
_LOADING = words(r"(?:model|weight)s? load|load(?:s|ing)? (?:the )?(?:model|weight)")
_RESTORING = words(r"snapshot|restor")
_DECLARED_LEVEL = words(r"(?:is|are|capture:?|scope:?) (?:an? )?(system|application).level")
_IN_SCOPE_WEIGHT = 4

# A name in "GPU: H100" or in "vLLM 0.9" is part of a listed setup.
_LISTED = re.compile(r"[\w ]{2,25}: |.{0,200}[a-zA-Z] v?\d{1,2}\.\d")
_MAX_NAMES = 30

_WORSE_TITLE = words(r"worse|slower|regressions|we los[et]")
_WORSE = words(r"(?:was|were|is|are|ran|runs?|came out) (?:[\w.%]{1,10} ){0,2}(?:slower|worse)")
_MAX_WORSE = 3

_OVERHEAD = words(
    r"overhead|slow-?down|(?:performance|runtime|throughput) (?:impact|penalty|hit|cost)"
    r"|slow(?:s|ed)\b|impact on (?:training|throughput|performance|step)"
)
_WINDOW = words(
    r"(?:over|during|across|for|in|per) (?:an? |the |each )?(?:\d[\d,.]{0,9}|one|two|ten|an)[ -]?"
    r"(?:[a-z]{3,10} )?(?:m?s\b|sec|min|h\b|hour|day|week|step|iteration|request|epoch)\w{0,5}"
    r"|window"
)
_WORKLOAD = words(r"\d{1,4}[bm][ -](?:param\w{0,6}|model)|workload: [\w.-]{1,30}")
_CORES = words(r"\d{1,4} cpu cores")
_NEARBY_SENTENCES = 3

_NameList = tuple[str, ...]


def setup_and_asserted(
    statements: Statements, rows: list[Row], baseline: str | None
) -> tuple[Setup, Names]:
    """Return the setup of the runs, and the names on the page that no run stands behind."""
    row_models = [row.model for row in rows if row.model]
    models, other_models = _timed_and_asserted(statements, MODEL, row_models)
    hardware, other_hardware = _timed_and_asserted(statements, ACCELERATOR)
    engines, other_engines = _timed_and_asserted(statements, ENGINE)
    if not hardware:
        machines = statements.find(INSTANCE) + statements.find(CPU)
        hardware = _distinct(mention.match[0] for mention in machines)
    purpose, capture = _purpose(statements), _capture(statements)
    storage = machine.storage_names(statements, [baseline or ""])
    stops, baseline_stops = clocks.stop_events(statements)
    setup = Setup(
        purpose=purpose,
        capture=capture,
        saves=_what_is_saved(purpose, capture),
        models=models,
        hardware=hardware,
        accelerators=machine.accelerator_count(statements),
        engines=engines,
        stops=stops,
        baseline=baseline,
        baseline_stops=baseline_stops,
        storage=tuple(storage),
        storage_bytes_per_s=machine.rated_bandwidth(statements, len(storage)),
        runs=method.run_count(statements),
    )
    return setup, Names(hardware=other_hardware, engines=other_engines, models=other_models)


def _score(statements: Statements, topic: re.Pattern[str]) -> int:
    """Count the sentences on a topic, with more weight on those that are about the runs."""
    return sum(
        _IN_SCOPE_WEIGHT if statement.in_scope else 1
        for statement in statements.all
        if topic.search(statement.undenied)
    )


def _purpose(statements: Statements) -> Purpose | None:
    training, serving = _score(statements, _TRAINING), _score(statements, _SERVING)
    if training == serving:
        return None
    return "training" if training > serving else "serving"


def _capture(statements: Statements) -> Capture | None:
    if declared := {mention.match[1].lower() for mention in statements.find(_DECLARED_LEVEL)}:
        return "system-level" if declared == {"system"} else "application-level"
    system, application = _score(statements, _SYSTEM_LEVEL), _score(statements, _APPLICATION_LEVEL)
    # A page about snapshots also speaks of the loading that they avoid, so its words count more.
    if system and 3 * system >= application:
        return "system-level"
    if application or _score(statements, _LOADING) > _score(statements, _RESTORING):
        return "application-level"
    return None


def _what_is_saved(purpose: Purpose | None, capture: Capture | None) -> str | None:
    if capture == "system-level":
        return "the whole process"
    if capture is None or purpose is None:
        return None
    return "the training state" if purpose == "training" else "the weights"


def _timed_and_asserted(
    statements: Statements, pattern: re.Pattern[str], in_rows: Sequence[str] = ()
) -> tuple[_NameList, _NameList]:
    """Split the names that match a pattern into those that a run stands behind, and the rest."""
    timed = _timed_names(statements.find(pattern), in_rows)
    keys = [canonical(name) for name in timed]
    prose = (sentence.text for sentence in statements.page.sentences if sentence.kind != "code")
    mentioned = _distinct(match[0] for text in prose for match in pattern.finditer(text))
    if pattern is ACCELERATOR:  # An A10 is not an A100, so only equal names are the same.
        return timed, tuple(name for name in mentioned if canonical(name) not in keys)

    # "Llama" adds nothing to "Llama-3-8B", on either list.
    def is_shortened(name: str) -> bool:
        own = canonical(name)
        return any(own in key for key in keys if key != own)

    def overlaps_timed(name: str) -> bool:
        own = canonical(name)
        return any(own in key or key in own for key in keys)

    return (
        tuple(name for name in timed if name in in_rows or not is_shortened(name)),
        tuple(name for name in mentioned if not overlaps_timed(name)),
    )


def _timed_names(mentions: list[Mention], in_rows: Sequence[str]) -> _NameList:
    """Return the names that stand with a run, or else those of the first sentence that has any."""

    def is_timed(mention: Mention) -> bool:
        if in_rows:  # The rows say what was timed, so only another result can add to that.
            return mention.statement.is_result or mention.statement.in_result_table
        return bool(
            mention.is_of_a_run
            or mention.sentence.kind in ("row", "heading")
            or _LISTED.match(mention.text)
            or machine.GPU_COUNT.search(mention.text)
        )

    timed = list(filter(is_timed, mentions))
    if not timed and not in_rows:
        timed = [mention for mention in mentions if mention.statement is mentions[0].statement]
    return _distinct([*in_rows, *(mention.match[0] for mention in timed)])


def _distinct(names: Iterable[str]) -> _NameList:
    """Keep the first spelling of each name."""
    by_key: dict[str, str] = {}
    for name in names:
        by_key.setdefault(canonical(name), name)
    return tuple(by_key.values())[:_MAX_NAMES]


def worse_results(statements: Statements) -> tuple[str, ...]:
    """Quote the sentences in which the authors say where their own system lost."""
    body = [statement for statement in statements.in_scope if statement.sentence.kind != "heading"]
    texts = [
        statement.text
        for statement in body
        if _WORSE_TITLE.search(statement.sentence.section.title)
        and re.search(r"\d ?(?:[x%]|m?s\b)", statement.text)
    ]
    if not texts:
        texts = [
            statement.text
            for statement in body
            if _WORSE.search(statement.text)
            and not re.search(r"(?i)cold|baseline|native|without", statement.text)
        ]
    return tuple(dict.fromkeys(" ".join(text.split()) for text in texts))[:_MAX_WORSE]


def overheads(statements: Statements, setup: Setup) -> Iterator[ClaimedOverhead]:
    """Yield each overhead percentage, with the workload, hardware and window that stand near it."""
    for index, statement in enumerate(statements.all):
        claimed = _overhead_in(statement.undenied)
        if not claimed:
            continue
        sentence = statement.sentence
        nearby = statements.all[max(index - _NEARBY_SENTENCES, 0) : index + _NEARBY_SENTENCES + 1]
        texts = [other.text for other in nearby if other.sentence.paragraph == sentence.paragraph]
        context = " ".join([statement.undenied, *texts, sentence.section.title])
        workload = _first_match(context, MODEL, _WORKLOAD)
        hardware = _first_match(context, ACCELERATOR, INSTANCE, _CORES)
        # A measured figure is from the page's setup. A slogan's may be from anywhere.
        if sentence.kind == "row" or TESTED.search(statement.undenied):
            if not workload and setup.models:
                workload = setup.models[0]
            if not hardware and setup.hardware:
                hardware = setup.hardware[0]
        yield ClaimedOverhead(
            line=sentence.line_at(claimed.start),
            claimed=claimed.text,
            workload=workload,
            hardware=hardware,
            window=_first_match(context, _WINDOW),
        )


def _overhead_in(text: str) -> ClaimedRatio | None:
    if _OVERHEAD.search(text):
        for claimed in ratios_in(text):
            if claimed.percent and _OVERHEAD.search(claimed.context(text, 60, 40)):
                return claimed
    return None


def _first_match(text: str, *patterns: re.Pattern[str]) -> str | None:
    for pattern in patterns:
        if match := pattern.search(text):
            return match[0]
    return None
