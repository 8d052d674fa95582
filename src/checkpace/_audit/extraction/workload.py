"""Find what was run: the model, and the size of its checkpoint."""

import re
from collections.abc import Iterator

from checkpace._audit.extraction.names import ACCELERATOR, MODEL, words
from checkpace._audit.extraction.statements import Mention, Statements
from checkpace._audit.figures import figures_in, parameter_counts
from checkpace._core.documents.audit import Item

# An unknown model is named as in "Model: Aurora", "the model is Aurora" or "Aurora, a 13B model".
_LABELLED_MODEL = words(r"(?:^|; )models?(?: name| tested| used)?: (?![\d~<>]|n/?a\b)[a-z]")
_MODEL_IS = re.compile(r"\b[Mm]odel (?:is|was) [A-Z]")
_DESCRIBED_MODEL = re.compile(r"\w [A-Z][\w.-]{2,20}(?: \w{1,8} model| model|, an? \d| \(\d)")
# "70B" counts parameters near these words, unless it counts something else, as in "70B tokens".
_OF_PARAMETERS = words(r"param|model|llms?\b|moe\b|dense\b|transformer")
_OF_OTHER_THINGS = re.compile(
    r"(?i)\s?(?:tok|files|rows|samples|context|downloads|times|users|ago|\d\d? ?s)"
)
_PARAMETERS_CELL = words(r"param\w{0,6}(?: count)?(?: \((?:[mb]|[mb]illions?)\): \d|: [\d,]{7})")
_MIN_PARAMETERS = 1e7

# A size is the checkpoint's near these words.
_SAVED_STATE = words(
    r"checkpoint|ckpt|snapshot|weigh|models?\b|files?\b|\w{0,10}tensors|state|artifact|image|size"
    r"|dump|payload|shard|on disk|load|sav(?:e|ing)|wrote|writ|restor"
)
_SNAPSHOT = words(r"checkpoint|ckpt|snapshot|artifact|image|dump")
_SURELY_SAVED_STATE = words(r"checkpoint|ckpt|snapshot|artifact|dump|weights|(?:size|on) disk")
# It is another thing's, such as a GPU's memory or a disk, after or before these.
_OTHER_BEFORE = words(
    r"(?:v?ram|memory|hbm|buffers?|chunks?|blocks?|buckets?|capacity|cache|disk|volume|storage|rss"
    r"|gpus?|ssd|nvme|(?:container|docker) image|limit|dataset|peak|hardware"
    r"|instance)\b[^;.,]{0,22}$"
)
_OTHER_AFTER = re.compile(
    r"(?i)\)? ?(?:of |each of )?(?:(?!(?:on|in|to|from|per|across|and|of) )\w{1,10} ){0,2}"
    r"(?:[dv]?ram|memory|hbm|ddr|buffer|chunk|block|bucket|nvme|ssd|disks?\b|gpus?\b|volume|storage"
    r"|cache|sxm|pcie|dataset|transfers|free|drives?\b|instance|file ?system|(?:container"
    r"|docker) image)"
)
# These two are sizes that `figures_in` does not see: "12Gi", and "Size (GB): 96" from a table.
_CLIPPED_UNIT = re.compile(
    r"(?<![\w.])\d{1,4}(?:\.\d{1,2})?Gi? (?:checkpoint|model|weights|snapshot)"
    r"|(?i:checkpoint|snapshot|size on disk)(?: size)?(?::| is| was) ~?\d{1,4}(?:\.\d{1,2})?Gi?\b"
)
_SIZE_CELL = words(
    r"(?:(?:checkpoint|ckpt|snapshot|model|file|total|weights?|image|^|(?<=; ))[\w ]{0,12}size"
    r"|checkpoint|snapshot|weights) ?(?:\(|\[|, )(?:in )?[kmgt]i?b[)\]]?: ~?\d"
)
_MIN_BYTES = 1e6
_DIGIT = re.compile(r"\d")


def model_item(statements: Statements) -> Item:
    """Look for the model's name and its parameter count, at best in one sentence."""
    counts = [*_parameter_counts(statements), *statements.find(_PARAMETERS_CELL)]
    names = statements.find(MODEL)
    if not names:
        names = statements.find(_LABELLED_MODEL) + statements.find(_MODEL_IS)
    if not names:
        names = [count for count in counts if _DESCRIBED_MODEL.search(count.text)]
    naming_sentences = {name.sentence for name in names}
    both = [count for count in counts if count.sentence in naming_sentences]
    both.sort(key=lambda mention: not mention.is_specific)
    return statements.item(
        {"the model's name": both or names, "its parameter count": both or counts}
    )


def _parameter_counts(statements: Statements) -> Iterator[Mention]:
    for statement in statements.in_scope:
        text = statement.text
        if not (MODEL.search(text) or _OF_PARAMETERS.search(text)):
            continue
        for count, match in parameter_counts(text):
            if _OF_OTHER_THINGS.match(text, match.end()):
                continue
            nearby = text[max(match.start() - 14, 0) : match.end() + 8]
            if count >= _MIN_PARAMETERS or "param" in nearby.lower():
                yield Mention(statement, match)


def size_item(statements: Statements, *, system_level: bool) -> Item:
    """Look for the checkpoint's size. For a snapshot of a process, the weights' is not enough."""
    sizes = [mention for mention, _ in checkpoint_sizes(statements)]
    sizes += statements.find(_SIZE_CELL) + statements.find(_CLIPPED_UNIT)
    sizes.sort(key=lambda mention: not mention.statement.in_result_table)
    exact = list(filter(_is_of_snapshot, sizes)) if system_level else sizes
    return statements.item({"the snapshot's own size": exact}, hints=exact or sizes)


def checkpoint_sizes(statements: Statements) -> Iterator[tuple[Mention, float]]:
    """Yield each size that is a model's or a checkpoint's, with its bytes."""
    for statement in statements.in_scope:
        text = statement.text
        if not (_SAVED_STATE.search(text) or MODEL.search(text)):
            continue
        for figure in figures_in(text):
            if figure.dimension != "size" or figure.value < _MIN_BYTES:
                continue
            first_digit = _DIGIT.search(text, figure.start)
            assert first_digit
            mention = Mention(statement, first_digit)
            is_of_state = _SAVED_STATE.search(_context(mention)) or MODEL.search(mention.before(60))
            if is_of_state and not is_size_of_other_thing(mention.before(40), text[figure.end :]):
                yield mention, figure.value


def is_size_of_other_thing(before: str, after: str) -> bool:
    """Say from the words around a size whether it is that of a GPU's memory, a disk or the like."""
    if ACCELERATOR.search(before[-14:]) or _OTHER_AFTER.match(after):
        return True
    if _SURELY_SAVED_STATE.search(before[-25:]) or MODEL.search(before[-25:]):
        return False
    return bool(_OTHER_BEFORE.search(before))


def _is_of_snapshot(size: Mention) -> bool:
    context = _context(size).lower()
    if _SNAPSHOT.search(context):
        return True
    return "size" in context and not re.search("weigh|model", context)


def _context(mention: Mention) -> str:
    """Return the words around a mention, within its own cell or clause."""
    start = mention.match.start()
    return mention.before(60) + mention.text[start : start + 45].partition(";")[0]
