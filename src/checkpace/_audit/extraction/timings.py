"""Collect the timings on a page as rows, each with its model, its size and its baseline's time."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from checkpace._audit.arithmetic import Pair
from checkpace._audit.extraction.names import MODEL, model_in, words
from checkpace._audit.extraction.statements import Statement, Statements
from checkpace._audit.extraction.tables import BASELINE, RATIO_COLUMN, USUAL_BASELINE, NumericTable
from checkpace._audit.extraction.workload import checkpoint_sizes, is_size_of_other_thing
from checkpace._audit.figures import Figure, figures_in, parameters_in
from checkpace._core.documents.audit import Clock, Row

_CLOCKS: dict[Clock, re.Pattern[str]] = {
    "restore": words(r"restor|resum|wak(?:e|ing)|recover|start|ready|boot"),
    "load": words(r"load|deserializ|read\b"),
    "save": words(
        r"sav(?:e|ing)|writ|dump|block|stall|serializ|added|captur"
        r"|checkpoint(?:ing)?(?: time|\W{0,2}(?:m?s\W?)?$)"
    ),
}
# A time or a size beside these words is not that of a whole save, load or restore.
_OTHER_TIME = words(r"tpot|step|training time|epoch|phase|stage|interval|durable|request")
_OTHER_SIZE = words(r"buffer|block|chunk|shard|each|per\b|memory|v?ram\b|peak|batch|bucket")

# These tell whether a table's rows are systems, cases or operations.
_SYSTEM_COLUMN = words(
    r"method|format|engine|loader|system|checkpoint type|tool|approach|backend|mode\b|librar"
    r"|strateg"
)
_CASE_COLUMN = words(r"model|workload|case|gpu|hardware|size|storage")
_OPERATION_LABEL = re.compile(
    r"(?i)(?:checkpoint )?(?:save|load|restore|resume|write|read)(?: time)?"
)
_TOTAL = re.compile(r"(?i)total\W{0,2}\w{0,4}\W?")
# In a column of ratios, the baseline's own row has "1.0x" or "baseline".
_BASELINE_MARK = re.compile(r"(?i)1(?:\.0{1,3})? ?x?|.{0,8}(?:baseline|ref\w{0,6}).?")
_MAX_SYSTEMS = 6

# These tell which of a sentence's two times is the authors' own.
_THEIRS = words(r"cold|baseline|native|without")
OURS = words(r"restor|snapshot|resum|ours?\b")
_CONTRAST = words(r"(?:vs|versus|against|compared|instead|than|while|whereas|and)\b")
_ROSE_FROM = re.compile(r"(?i)\b(?:went|goes|rose|grew|increased)(?: up)? from $")


class _TimedCase(NamedTuple):
    """A table's row is about this model and this checkpoint."""

    model: str | None
    parameters: float | None
    bytes: float | None


def rows(tables: list[NumericTable], statements: Statements) -> list[Row]:
    """Return the timings in the tables of results or, if they have none, those in sentences."""
    usual_clock = max(_CLOCKS, key=lambda clock: len(statements.find(_CLOCKS[clock])))
    found = [row for table in tables for row in _table_rows(table, usual_clock)]
    if not found:
        results = (statement for statement in statements.in_scope if statement.is_result)
        found = list(filter(None, map(_prose_row, results)))
    # A page about one checkpoint gives its size once, and not in each row.
    sizes = {size for _, size in checkpoint_sizes(statements)}
    if len(sizes) == 1 and len({(row.model, row.parameters) for row in found}) == 1:
        (size,) = sizes
        found = [row.model_copy(update={"bytes": row.bytes or size}) for row in found]
    found = [row for row in found if row.line not in statements.page.misaligned_rows]
    return sorted(found, key=lambda row: row.line)


def baseline_name(table: NumericTable) -> str | None:
    """Return the name of a table's baseline, from a column or a row, without its unit."""
    columns = [column for column in table.measurements if table.dimension(column) != "size"]
    names = _baselines_among([table.header[column] for column in columns])
    if not names:
        names = _baseline_systems(table)
    return re.sub(r"(?i) (?:time\b.*|[(\[].*)", "", names[0]) if names else None


def rival_names(table: NumericTable) -> list[str]:
    """Return the systems that a table times side by side, in its rows or in its columns."""
    systems = list(dict.fromkeys(filter(None, _system_of_each_row(table))))
    if len(systems) > 1:
        return systems
    names = [table.header[column] for column in _time_columns(table)]
    if len(names) > 1 and any(re.match(r"(?i)ours?\b", name) for name in names):
        return names
    return []


def _table_rows(table: NumericTable, usual_clock: Clock) -> Iterator[Row]:
    """Yield each time that is not a baseline's. `usual_clock` is for a table that names none."""
    columns = _time_columns(table)
    if not columns:
        return
    header, source = table.header, table.source
    baseline_names = _baselines_among([header[column] for column in columns])
    baseline_columns = [column for column in columns if header[column] in baseline_names]
    own_columns = [column for column in columns if column not in baseline_columns]
    titles = [title for _, title in reversed(source.section.headings)]
    table_clock = _clock_in(header[0], source.caption, *titles) or usual_clock
    cases, systems = _case_of_each_row(table), _system_of_each_row(table)
    baseline_systems = _baseline_systems(table)
    table_rows = list(zip(table.rows, table.figures, cases, systems, strict=True))

    for column in own_columns[:_MAX_SYSTEMS]:
        column_clock = _clock_in(header[column])
        # A column is named after its clock, as "Load" is, or else after its system.
        column_system = header[column] if len(columns) > 1 and not column_clock else None
        # The baseline's time is in another column of the same row, or in another row of this one.
        rivals = [n for n in baseline_columns if _compete(column_clock, _clock_in(header[n]))]
        rival_clock = _clock_in(header[rivals[0]]) if rivals else None
        in_baseline_rows: dict[_TimedCase, float] = {}
        for _, figures, case, system in table_rows:
            if system in baseline_systems and (time := figures[column]):
                in_baseline_rows.setdefault(case, time.value)

        for cells, figures, case, system in table_rows:
            time = figures[column]
            if not time or time.dimension != "time" or system in baseline_systems:
                continue
            beside = figures[rivals[0]] if rivals else None
            yield Row(
                line=cells[column].line,
                clock=column_clock or _clock_in(cells[0].text) or rival_clock or table_clock,
                time_s=time.value,
                baseline_s=beside.value if beside else in_baseline_rows.get(case),
                system=system or column_system,
                **case._asdict(),
            )


def _clock_in(*texts: str) -> Clock | None:
    """Return the clock that is named by the first text that names any."""
    for text in texts:
        for clock, pattern in _CLOCKS.items():
            if pattern.search(text):
                return clock
    return None


def _compete(ours: Clock | None, theirs: Clock | None) -> bool:
    """Say whether two clocks can be compared. A cold start competes with a load, but not a save."""
    if ours is None or theirs is None:
        return True
    return (ours == "save") == (theirs == "save")


def _time_columns(table: NumericTable) -> list[int]:
    """Return the columns that time a whole save, load or restore."""
    header = table.header
    if _OTHER_TIME.search(header[0]) or not any(header):
        return []
    columns = [
        column
        for column in table.measurements
        if table.dimension(column) == "time"
        and not _OTHER_TIME.search(header[column])
        and not RATIO_COLUMN.search(header[column])
    ]
    # Beside a total the others are its stages, and beside a median they repeat it.
    main = [n for n in columns if _TOTAL.fullmatch(header[n]) or header[n].lower() == "median"]
    return main or columns


def _baselines_among(names: Sequence[str]) -> list[str]:
    """Return the names that look like a baseline's, unless all of them do."""
    distinct = list(dict.fromkeys(filter(None, names)))
    for pattern in (BASELINE, USUAL_BASELINE):
        matching = list(filter(pattern.search, distinct))
        if 0 < len(matching) < len(distinct):
            return matching
    return []


def _baseline_systems(table: NumericTable) -> list[str]:
    """Return the systems whose rows are marked as the baseline, or else are named like one."""
    systems = _system_of_each_row(table)
    ratios = [column for column, name in enumerate(table.header) if RATIO_COLUMN.search(name)]
    baselines = [
        system
        for system, row in zip(systems, table.rows, strict=True)
        if system and any(_BASELINE_MARK.fullmatch(row[column].text) for column in ratios)
    ]
    if not baselines:
        # The first such name counts, with its variants, which share its first two words.
        named = _baselines_among(systems)
        baselines = [name for name in named if name.split()[:2] == named[0].split()[:2]]
    return list(dict.fromkeys(baselines))[:_MAX_SYSTEMS]


def _system_of_each_row(table: NumericTable) -> list[str]:
    """Return the name of each row's system, which is "" if the rows are not systems."""
    for column, name in enumerate(table.header):
        if _SYSTEM_COLUMN.search(name) and not table.dimension(column):
            return [row[column].text for row in table.rows]
    labels = [row[0].text for row in table.rows]
    labels_are_systems = (
        not table.dimension(0)
        and (_baselines_among(labels) or any(map(RATIO_COLUMN.search, table.header)))
        and not _CASE_COLUMN.search(table.header[0])
        and not any(map(MODEL.fullmatch, labels[:_MAX_SYSTEMS]))
        and not all(map(_OPERATION_LABEL.fullmatch, labels))
    )
    return labels if labels_are_systems else [""] * len(labels)


def _case_of_each_row(table: NumericTable) -> list[_TimedCase]:
    cases: list[_TimedCase] = []
    for row, cells in enumerate(table.rows):
        model = _model_of(table, row)
        parameters = _parameters_of(table, row) or parameters_in(model or "")
        case = _TimedCase(model, parameters, _bytes_of(table, row))
        if cases and not cells[0].text:  # An empty first cell repeats the one above.
            above = cases[-1]
            case = _TimedCase(
                case.model or above.model,
                case.parameters or above.parameters,
                case.bytes or above.bytes,
            )
        cases.append(case)
    return cases


def _model_of(table: NumericTable, row: int) -> str | None:
    """Take the model from a column called so, or else from any cell or the section's title."""
    texts = [cell.text for cell in table.rows[row]]
    for name, text in zip(table.header, texts, strict=True):
        if text and re.fullmatch(r"(?i)models?(?: name)?", name):
            return text
    return next(filter(None, map(model_in, [*texts, table.source.section.title])), None)


def _parameters_of(table: NumericTable, row: int) -> float | None:
    """Take the count from a column like "Params (B)", or from a "Size" that holds "70B"."""
    for name, cell, figure in zip(table.header, table.rows[row], table.figures[row], strict=True):
        is_count_as_size = "size" in name.lower() and not figure and cell.text[-1:] in "MBT"
        if "param" in name.lower() or is_count_as_size:
            scale = "".join(re.findall(r"\(([MBT])\)", name))
            if count := parameters_in(f"{cell.text}{scale} parameters"):
                return count
    return None


def _bytes_of(table: NumericTable, row: int) -> float | None:
    """Take the size from a column, the checkpoint's first, or else from the label or the title."""
    sizes = {
        name: figure.value
        for name, figure in zip(table.header, table.figures[row], strict=True)
        if figure and figure.dimension == "size" and not _OTHER_SIZE.search(name)
    }
    for name, size in sizes.items():
        if re.search(r"(?i)checkpoint|snapshot", name):
            return size
    if sizes:
        return next(iter(sizes.values()))
    for text in (table.rows[row][0].text, table.source.section.title):
        for figure in figures_in(text):
            is_size = figure.dimension == "size" and figure.value
            if is_size and not is_size_of_other_thing(text[: figure.start], text[figure.end :]):
                return figure.value
    return None


def _prose_row(statement: Statement) -> Row | None:
    """Read a sentence that gives one time, or one time against the baseline's."""
    text = statement.text
    figures = [figure for figure in figures_in(text) if figure.value]
    times = [figure for figure in figures if figure.dimension == "time"]
    sizes = [figure.value for figure in figures if figure.dimension == "size"]
    clocks = [clock for clock, pattern in _CLOCKS.items() if pattern.search(text)]
    if not clocks or ";" in text:
        return None
    if len(times) == 1:
        # "Until it is durable" says where this one clock stops, and brings in no other time.
        is_other_time = _OTHER_TIME.search(text.replace("durable", ""))
        if len(clocks) > 1 or is_other_time or BASELINE.search(text):
            return None
        baseline, time = None, times[0]
    elif len(times) == 2:
        compares = re.search(r"(?i)\b(?:from|vs|versus|against|instead|cold)\b", text)
        if not compares or _OTHER_TIME.search(text):
            return None
        longer_first = sorted(times, key=lambda figure: -figure.value)
        baseline, time = baseline_first(text, *times) or longer_first
    else:
        return None
    return Row(
        line=statement.sentence.line_at(times[0].start),
        clock=clocks[0],
        time_s=time.value,
        baseline_s=baseline.value if baseline else None,
        model=model_in(text),
        parameters=parameters_in(text),
        bytes=sizes[0] if len(sizes) == 1 and not _OTHER_SIZE.search(text) else None,
    )


def baseline_first(text: str, first: Figure, second: Figure) -> Pair | None:
    """Put the baseline's time before the authors' own, or return None if the words do not tell.

    The values play no part, because the authors' own time need not be the shorter.
    """
    if _ROSE_FROM.search(text[: first.start][-30:]) and text[first.end : second.start] == " to ":
        return first, second
    contrast = _CONTRAST.search(text, first.end, second.start)
    if not contrast:
        return None
    # What follows a comma or a colon is the sentence's conclusion, and names both.
    rest = re.split(r"[,:;(]", text[second.end :], maxsplit=1)[0]
    left, right = text[: contrast.start()], text[contrast.end() : second.end] + rest

    def names_only(half: str, one: re.Pattern[str], other: re.Pattern[str]) -> bool:
        return bool(one.search(half)) and not other.search(half)

    if names_only(left, _THEIRS, OURS) and names_only(right, OURS, _THEIRS):
        return first, second
    if names_only(left, OURS, _THEIRS) and names_only(right, _THEIRS, OURS):
        return second, first
    return None
