"""What it ran on: the hardware, the engine and the storage."""

import re
from collections import Counter
from collections.abc import Sequence

from checkpace._audit.figures import figures
from checkpace._audit.reading import names
from checkpace._audit.reading.names import ACCELERATOR, ENGINE, QUANTITY, STORAGE, pattern
from checkpace._audit.reading.parts import Found, of_parts
from checkpace._audit.reading.statements import Hit, Statements

_MAKER = r"(?:(?:nvidia|amd|intel|google|tesla|geforce|instinct|radeon|hgx|dgx|blackwell)[ -]){0,3}"
GPU_COUNT = re.compile(
    rf"(?i)(?<![\w.,-])(?<!cuda )(?<!rtx )({QUANTITY})(?: ?[x*] ?|[ -]){_MAKER}"
    rf"(?:\d{{2,3}} ?gb )?(?:(?:gpu|tpu|accelerator|chip|card)s?\b|{ACCELERATOR.pattern})"
    rf"|(?:{ACCELERATOR.pattern})[^;.,]{{0,14}}?(?:[ \d(]x ?|\* ?|(?<=\d)x)(\d{{1,4}})\b(?<!x16)"
    r"|\b(?:gpus|gpu count|(?:num\w{0,3}|#)[ _]?(?:of )?gpus?"
    r"|world.size)[:=] ?(\d{1,6})\b(?! ?[gx])"
)
_IMPLIED_COUNT = pattern(
    r"(?:tp|tensor.parallel\w{0,3}(?:.size)?) ?[:=]? ?\d{1,2}\b|v\d[ep]?-\d{1,4}\b|nvl\d\d|an? dgx"
    rf"|(?:on|used|using) an? (?:{_MAKER}|apple |mac\w{{0,4}} (?:\w{{3,6}} )?)"
    rf"(?:{ACCELERATOR.pattern})(?![^.,;]{{0,12}}(?:cluster|node|pod))"
    rf"|(?:{ACCELERATOR.pattern}) (?:\(\d\)|laptop)"
)
_NODES = pattern(rf"(?<![\d.,])({QUANTITY})[ x-]{{1,3}}(?:nodes?|machines|servers|hosts)\b")
_EACH_NODE = pattern(r"each|per (?:node|machine|server|host)|nodes (?:x|of|with) ")
_ONLY_USED = re.compile(r"(?i)only @ (?:was|were|is|are) used|used only @")
_ANY_GPU = pattern(r"gpus?\b|tpus?\b")
_CPU_ONLY = pattern(r"cpu[ -]only")
_CORES = pattern(r"\d{1,3}[ -](?:cpu |v)?(?:cores?|cpus?)\b")
_VERSION = (
    r"(?:-(?:core|lm))?[):,]? ?\(?(?:version:? ?|==|@)?"
    r"(?:v?\d{1,4}\.\d{1,3}(?!\d| ?(?:%|(?:[sx]|[gmt]i?b|sec|seconds|ms|min)\b))|(?:at )?commit \w)"
)
_VERSIONED = re.compile(
    rf"(?i)(?:{ENGINE.pattern}|{names.LOADER.pattern}){_VERSION}"
    rf"|\b(?:engine|library|framework|loader|runtime)s?[:.] [\w -]{{2,30}}?{_VERSION}"
)
_CONFIGURED = pattern(
    r"(?<![\w-])--[a-z][\w-]{2,30}|(?:tp|pp|dp|ep) ?[=:-]? ?\d|zero-?\d|recipes?\b|unmodified"
    r"|(?:tensor|pipeline|data|expert).parallel|(?:default|stock) (?:setting|config|option|flag)"
    r"|(?:its|their|with|the) defaults|batch.size|concurrency|max.model.len|eager|context length"
    r"|\d{1,3} (?:[a-z/]{2,10} )?(?:threads|workers|readers|streams)"
    r"|(?:thread|worker)s?(?: counts?)?: \d"
    r"|memory.utilization|async\w{0,7} (?:save )?enabled|cuda.?graph.mode"
)
_RELEASE = re.compile(
    r"\b(?!(?i:cuda|driver|python|ubuntu|kernel|nccl|rocm|pcie|kubernetes|k8s"
    r"|tpu))[A-Za-z][\w-]{2,30}"
    r" (?:\(?v\d{1,3}\.\d|at commit [0-9a-f]{7})"
)
_PRECISION = pattern(r"(?:b?f|fp|int)(?:4|8|16|32)\b|b?float\d\d|shard|context|batching|quantiz")
_PUBLISHED = pattern(r"(?:public|published|official)[\w ]{0,20} recipes?|recipes?,? unmodified")
_STACK = pattern(r"(?:cuda|rocm) \d{1,2}\.\d")
_OTHER_COMMAND = pattern(r"(?:sbatch|pip|docker|gcloud|kubectl|curl|git|apt|helm|uv|conda|aws) ")
_CACHE = pattern(r"(?:page|system|os|disk|file ?system)[ -]cache")
_SOME_STORAGE = pattern(
    r"(?:local|shared|network(?:ed)?|remote|object|cloud|distributed|parallel|attached|block) "
    r"(?:disks?|drives?|stor(?:age|e)|file ?systems?|fs\b|volumes?)|pvc\b|b/s storage"
)
_ANY_STORAGE = pattern(
    r"(?:from|to|on) (?:the )?disk|(?:in|from) (?:host|cpu|shared) (?:memory|ram)"
)
_LABELLED_STORAGE = pattern(
    r"(?:^|; )(?:storage|disk|file ?system)(?: \w{1,10})?: (?!n/?a\b|none|see |var[iy]|any\b)[\w/]"
)
_OF_STORAGE = pattern(r"stor(?:age|ed)|disk|result|experiment|test|benchmark")
_IN_USE = pattern(
    r"(?:from|to|on|in|with|using|via|over|across|is|was|were|are|has"
    r"|had) (?:[\w./-]{1,15} ){0,4}/?$"
)
_GENERAL = re.compile(r"(?i)(?:restor|load|read|sav|writ)ing (?:from|to)\b")
_RATED = pattern(r"bandwidth|throughput|rated|up to|capable|delivers|provisioned|speed|sequential")
_ACHIEVED = pattern(r"reach|achiev|we (?:saw|got)|effective|implied")
_TIME = re.compile(r"\d ?(?:m?s|sec\w{0,4})\b")
_MOST_IN_A_NODE = 16
_LINK = re.compile(r"\b(\d{1,3}) ?GbE\b")


def hardware(page: Statements) -> Found:
    kinds = sorted(page.find(ACCELERATOR), key=lambda each: (not each.of_a_run, not each.firm))
    counts = gpu_counts(page) or list(page.find(_IMPLIED_COUNT)) * bool(kinds)
    if instances := list(page.find(names.INSTANCE)):
        return of_parts({"the instance": instances, "its accelerators": counts or instances})
    if not kinds and (processors := list(page.find(names.CPU))):
        on_cpu = any(page.find(_CPU_ONLY)) or not any(page.find(_ANY_GPU))
        cores = list(page.find(_CORES)) * on_cpu
        return of_parts({"the processor": processors, "the accelerators, or the cores": cores})
    both = [each for each in counts if ACCELERATOR.search(each.text)]
    # A type that is named in passing need not be the one that was counted.
    counts *= bool(both or not kinds or kinds[0].firm)
    return of_parts({"the accelerators' type": both or kinds, "their count": counts})


def accelerators(page: Statements) -> int | None:
    """The count that is given most often, over all nodes."""

    def total(hit: Hit) -> int:
        nodes = _NODES.search(hit.text) if _EACH_NODE.search(hit.text) else None
        count = names.quantity(hit.match)
        return count * (names.quantity(nodes) if nodes and count <= _MOST_IN_A_NODE else 1)

    hits = gpu_counts(page)
    # "It has 4 GPUs, and only one GPU was used."
    used = [each for each in hits if _ONLY_USED.search(_around(each))]
    counts = Counter(map(total, used or hits))
    return next((count for count, _ in counts.most_common(1) if count), None)


def _around(hit: Hit) -> str:
    return f"{hit.before(12)}@{hit.text[hit.match.end() :][:12]}"


def gpu_counts(page: Statements) -> list[Hit]:
    """Not a slogan's, and first those that stand with a type."""
    typed = {each.statement.sentence.section for each in page.find(ACCELERATOR)}
    found = page.find(GPU_COUNT)
    kept = (each for each in found if each.of_a_run or each.statement.sentence.section in typed)
    return sorted(kept, key=lambda each: not ACCELERATOR.search(each.text))


def engine(page: Statements) -> Found:
    versions = list(page.find(_VERSIONED))
    named = versions or list(page.find(ENGINE))
    if not named:
        return of_parts({"": list(page.find(_RELEASE)), "the engine and its configuration": []})
    # A published recipe names its version, once the stack under it dates it.
    if not versions and any(page.find(_PUBLISHED, ENGINE)):
        versions = list(page.find(_STACK))
    settings = [each for each in page.find(_CONFIGURED) if not _OTHER_COMMAND.search(each.text)]
    settings.sort(key=lambda each: not ENGINE.search(each.text))
    settings = settings or list(page.find(_PRECISION, _VERSIONED))
    return of_parts({"the engine": named, "its version": versions, "its configuration": settings})


def storage(page: Statements, baselines: Sequence[str]) -> Found:
    def in_use(hit: Hit) -> bool:
        sentence, before = hit.statement.sentence, hit.before(70)
        # "Reading from tmpfs is quick" holds anywhere, and so says nothing of these runs.
        if sentence.kind == "code" or (_GENERAL.match(hit.text) and not hit.of_a_run):
            return False
        if _names_a_baseline(hit, baselines):
            return False
        if hit.of_a_run or ": " in before or sentence.kind == "header":
            return True
        if hit.firm and (_IN_USE.search(before) or " " in hit.match[0]):
            return True
        return len(hit.text) < 80 and any(
            _OF_STORAGE.search(t) for _, t in sentence.section.headings
        )

    named = list(page.find(STORAGE))
    named.sort(key=lambda each: (not _OF_STORAGE.search(each.text), not each.of_a_run))
    exact = list(filter(in_use, named))
    vague = [*page.find(_LABELLED_STORAGE), *page.find(_SOME_STORAGE), *page.find(_CACHE)]
    vague += [each for each in page.find(_ANY_STORAGE) if each.firm]
    gap = "a word that these runs used it" if named else "the device or service that was used"
    return of_parts({"the storage": exact or named or vague, gap: exact})


def _names_a_baseline(hit: Hit, baselines: Sequence[str]) -> bool:
    """A column called "Legacy NFS" does not say where the other column's runs wrote."""
    cell = hit.before(40) + re.split("[;:]", hit.text[hit.match.start() :][:40])[0]
    return hit.statement.sentence.kind in ("header", "row") and cell.strip() in baselines


def storage_names(page: Statements, baselines: Sequence[str]) -> list[str]:
    hits = (e for e in page.find(STORAGE) if e.firm and not _names_a_baseline(e, baselines))
    found = dict.fromkeys(names.storage_name(each.match) for each in hits)
    # "NVMe" adds nothing to "one NVMe drive".
    return [each for each in found if not any(each in other != each for other in found)]


def bandwidth(page: Statements, storages: int) -> float | None:
    """The most that the page says its storage can give."""
    rates: list[float] = []
    for each in page.scoped:
        text = each.text
        below = STORAGE.search(each.sentence.section.title) and _RATED.match(text)
        named = STORAGE.search(text) or re.search(r"(?i)\b(?:storage|disk)\b", text)
        # "26 GB/s from NVMe" is a result, unless it is called a rating or a time stands apart.
        rated = _RATED.search(text) or _TIME.search(text) or ":" in text
        cell = each.tabulated or (each.sentence.kind == "row" and ";" in text)
        measured = cell or _ACHIEVED.search(text) or (each.result and not rated)
        if (
            not (below or named)
            or measured
            or re.search(r"(?i)per (?:node|gpu|client|host|work)", text)
        ):
            continue
        drives = re.search(r"(?i)(\d{1,3}) ?x? (?:\w{1,8} ){0,2}(?:nvme|ssd|drive)", text)
        times = int(drives[1]) if drives and re.search(r"(?i)\beach\b|per drive", text) else 1
        rates += [found.value * times for found in figures(text) if found.dimension == "bandwidth"]
        rates += [int(found[1]) * 1e9 / 8 for found in _LINK.finditer(text)]
    # With more kinds of storage than figures, a row may be from one that has none.
    return max(rates) or None if rates and len(rates) >= storages - 1 else None
