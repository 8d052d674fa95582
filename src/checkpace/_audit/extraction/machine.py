"""Find what the benchmark ran on: the hardware, the engine and the storage."""

import re
from collections import Counter
from collections.abc import Sequence

from checkpace._audit.extraction import names
from checkpace._audit.extraction.names import ACCELERATOR, ENGINE, QUANTITY, STORAGE, words
from checkpace._audit.extraction.statements import Mention, Statement, Statements
from checkpace._audit.figures import figures_in
from checkpace._core.documents.audit import Item

_MAKER = r"(?:(?:nvidia|amd|intel|google|tesla|geforce|instinct|radeon|hgx|dgx|blackwell)[ -]){0,3}"
# This matches "8x NVIDIA H100", "four GPUs", "H100 SXM x 8" and "GPUs: 8".
GPU_COUNT = re.compile(
    rf"(?i)(?<![\w.,-])(?<!cuda )(?<!rtx )({QUANTITY})(?: ?[x*] ?|[ -]){_MAKER}"
    rf"(?:\d{{2,3}} ?gb )?(?:(?:gpu|tpu|accelerator|chip|card)s?\b|{ACCELERATOR.pattern})"
    rf"|(?:{ACCELERATOR.pattern})[^;.,]{{0,14}}?(?:[ \d(]x ?|\* ?|(?<=\d)x)(\d{{1,4}})\b(?<!x16)"
    r"|\b(?:gpus|gpu count|(?:num\w{0,3}|#)[ _]?(?:of )?gpus?"
    r"|world.size)[:=] ?(\d{1,6})\b(?! ?[gx])"
)
# "TP=4", "a DGX" and "on an RTX 4090" each imply a count.
_IMPLIED_COUNT = words(
    r"(?:tp|tensor.parallel\w{0,3}(?:.size)?) ?[:=]? ?\d{1,2}\b|v\d[ep]?-\d{1,4}\b|nvl\d\d|an? dgx"
    rf"|(?:on|used|using) an? (?:{_MAKER}|apple |mac\w{{0,4}} (?:\w{{3,6}} )?)"
    rf"(?:{ACCELERATOR.pattern})(?![^.,;]{{0,12}}(?:cluster|node|pod))"
    rf"|(?:{ACCELERATOR.pattern}) (?:\(\d\)|laptop)"
)
_NODES = words(rf"(?<![\d.,])({QUANTITY})[ x-]{{1,3}}(?:nodes?|machines|servers|hosts)\b")
_EACH_NODE = words(r"each|per (?:node|machine|server|host)|nodes (?:x|of|with) ")
_ANY_GPU = words(r"gpus?\b|tpus?\b")
_CPU_ONLY = words(r"cpu[ -]only")
_CORES = words(r"\d{1,3}[ -](?:cpu |v)?(?:cores?|cpus?)\b")
_MAX_GPUS_PER_NODE = 16

# These match "vLLM v0.9.1" and "Engine: Thaw 2.1", but not "vLLM 4.1 s".
_VERSION = (
    r"(?:-(?:core|lm))?[):,]? ?\(?(?:version:? ?|==|@)?"
    r"(?:v?\d{1,4}\.\d{1,3}(?!\d| ?(?:%|(?:[sx]|[gmt]i?b|sec|seconds|ms|min)\b))|(?:at )?commit \w)"
)
_VERSIONED = re.compile(
    rf"(?i)(?:{ENGINE.pattern}|{names.LOADER.pattern}){_VERSION}"
    rf"|\b(?:engine|library|framework|loader|runtime)s?[:.] [\w -]{{2,30}}?{_VERSION}"
)
_CONFIGURED = words(
    r"(?<![\w-])--[a-z][\w-]{2,30}|(?:tp|pp|dp|ep) ?[=:-]? ?\d|zero-?\d|recipes?\b|unmodified"
    r"|(?:tensor|pipeline|data|expert).parallel|(?:default|stock) (?:setting|config|option|flag)"
    r"|(?:its|their|with|the) defaults|batch.size|concurrency|max.model.len|eager|context length"
    r"|\d{1,3} (?:[a-z/]{2,10} )?(?:threads|workers|readers|streams)"
    r"|(?:thread|worker)s?(?: counts?)?: \d"
    r"|memory.utilization|async\w{0,7} (?:save )?enabled|cuda.?graph.mode"
)
# This matches a release of any tool, such as "Thaw v1.2", apart from the system's own software.
_RELEASE = re.compile(
    r"\b(?!(?i:cuda|driver|python|ubuntu|kernel|nccl|rocm|pcie|kubernetes|k8s"
    r"|tpu))[A-Za-z][\w-]{2,30}"
    r" (?:\(?v\d{1,3}\.\d|at commit [0-9a-f]{7})"
)
_PRECISION = words(r"(?:b?f|fp|int)(?:4|8|16|32)\b|b?float\d\d|shard|context|batching|quantiz")
_PUBLISHED_RECIPE = words(
    r"(?:public|published|official)[\w ]{0,20} recipes?|recipes?,? unmodified"
)
_CUDA_VERSION = words(r"(?:cuda|rocm) \d{1,2}\.\d")
# The flags of these commands do not configure the engine.
_OTHER_COMMAND = words(r"(?:sbatch|pip|docker|gcloud|kubectl|curl|git|apt|helm|uv|conda|aws) ")

# These four speak of storage, but name no device or service.
_CACHE = words(r"(?:page|system|os|disk|file ?system)[ -]cache")
_KIND_OF_STORAGE = words(
    r"(?:local|shared|network(?:ed)?|remote|object|cloud|distributed|parallel|attached|block) "
    r"(?:disks?|drives?|stor(?:age|e)|file ?systems?|fs\b|volumes?)|pvc\b|b/s storage"
)
_DISK_OR_MEMORY = words(
    r"(?:from|to|on) (?:the )?disk|(?:in|from) (?:host|cpu|shared) (?:memory|ram)"
)
_LABELLED_STORAGE = words(
    r"(?:^|; )(?:storage|disk|file ?system)(?: \w{1,10})?: (?!n/?a\b|none|see |var[iy]|any\b)[\w/]"
)
_OF_STORAGE = words(r"stor(?:age|ed)|disk|result|experiment|test|benchmark")
_IN_USE = words(
    r"(?:from|to|on|in|with|using|via|over|across|is|was|were|are|has"
    r"|had) (?:[\w./-]{1,15} ){0,4}/?$"
)
_GENERAL_TRUTH = re.compile(r"(?i)(?:restor|load|read|sav|writ)ing (?:from|to)\b")
# These tell the bandwidth that storage is rated at from the one that a run reached.
_RATED = words(r"bandwidth|throughput|rated|up to|capable|delivers|provisioned|speed|sequential")
_ACHIEVED = words(r"reach|achiev|we (?:saw|got)|effective|implied")
_TIME = re.compile(r"\d ?(?:m?s|sec\w{0,4})\b")
_ETHERNET = re.compile(r"\b(\d{1,3}) ?GbE\b")


def hardware_item(statements: Statements) -> Item:
    """Look for the accelerators' type and count, or else for an instance type or a processor."""
    types = statements.find(ACCELERATOR)
    types.sort(key=lambda mention: (not mention.is_of_a_run, not mention.is_specific))
    counts = _gpu_counts(statements)
    if types and not counts:
        counts = statements.find(_IMPLIED_COUNT)
    if instances := statements.find(names.INSTANCE):  # An instance type implies its accelerators.
        return statements.item({"the instance": instances, "its accelerators": counts or instances})
    if not types and (processors := statements.find(names.CPU)):
        on_cpu = statements.find(_CPU_ONLY) or not statements.find(_ANY_GPU)
        cores = statements.find(_CORES) if on_cpu else []
        return statements.item(
            {"the processor": processors, "the accelerators, or the cores": cores}
        )
    both = [count for count in counts if ACCELERATOR.search(count.text)]
    if types and not both and not types[0].is_specific:
        counts = []  # A type that is named in passing need not be the one that was counted.
    return statements.item({"the accelerators' type": both or types, "their count": counts})


def accelerator_count(statements: Statements) -> int | None:
    """Return the count that the page gives most often, over all nodes."""
    mentions = _gpu_counts(statements)
    in_use = list(filter(_says_only_these_were_used, mentions))
    totals = Counter(map(_over_all_nodes, in_use or mentions))
    return next((total for total, _ in totals.most_common(1) if total), None)


def _gpu_counts(statements: Statements) -> list[Mention]:
    """Find the counts that are not a slogan's, and put first those that stand with a type."""
    sections_with_type = {mention.sentence.section for mention in statements.find(ACCELERATOR)}
    counts = [
        count
        for count in statements.find(GPU_COUNT)
        if count.is_of_a_run or count.sentence.section in sections_with_type
    ]
    return sorted(counts, key=lambda count: not ACCELERATOR.search(count.text))


def _says_only_these_were_used(count: Mention) -> bool:
    """Say whether this is the second count in "It has 4 GPUs, and only one GPU was used"."""
    before, after = count.before(12).lower(), count.text[count.match.end() :].lower()
    if before.endswith("used only "):
        return True
    return before.endswith("only ") and bool(re.match(r" (?:was|were|is|are) used", after))


def _over_all_nodes(mention: Mention) -> int:
    """Return 16 for the 8 in "2 nodes of 8 H100 each", and any other count as it is."""
    count = names.quantity(mention.match)
    nodes = _NODES.search(mention.text)
    if nodes and count <= _MAX_GPUS_PER_NODE and _EACH_NODE.search(mention.text):
        return count * names.quantity(nodes)
    return count


def engine_item(statements: Statements) -> Item:
    """Look for the engine's name, its version and its configuration."""
    versions = statements.find(_VERSIONED)
    engines = versions or statements.find(ENGINE)
    if not engines:
        releases = statements.find(_RELEASE)
        return statements.item({"the engine and its configuration": []}, hints=releases)
    # A published recipe implies the engine's version, once the CUDA under it gives its date.
    if not versions and statements.find(_PUBLISHED_RECIPE, ENGINE):
        versions = statements.find(_CUDA_VERSION)
    settings = [
        setting
        for setting in statements.find(_CONFIGURED)
        if not _OTHER_COMMAND.search(setting.text)
    ]
    settings.sort(key=lambda setting: not ENGINE.search(setting.text))
    if not settings:
        settings = statements.find(_PRECISION, _VERSIONED)
    return statements.item(
        {"the engine": engines, "its version": versions, "its configuration": settings}
    )


def storage_item(statements: Statements, baselines: Sequence[str]) -> Item:
    """Look for the device or service that these runs used. `baselines` are names from tables."""
    named = statements.find(STORAGE)
    if not named:
        vague = [
            *statements.find(_LABELLED_STORAGE),
            *statements.find(_KIND_OF_STORAGE),
            *statements.find(_CACHE),
            *(mention for mention in statements.find(_DISK_OR_MEMORY) if mention.is_specific),
        ]
        return statements.item({"the device or service that was used": []}, hints=vague)
    named.sort(key=lambda mention: (not _OF_STORAGE.search(mention.text), not mention.is_of_a_run))
    used = [
        mention
        for mention in named
        if _was_used(mention) and not _names_a_baseline(mention, baselines)
    ]
    return statements.item({"a word that these runs used it": used}, hints=used or named)


def _was_used(storage: Mention) -> bool:
    """Say whether the runs used a storage, which the page may also just talk about."""
    sentence, before = storage.sentence, storage.before(70)
    if sentence.kind == "code":
        return False
    if storage.is_of_a_run:
        return True
    # "Reading from tmpfs is quick" holds anywhere, and so says nothing of these runs.
    if _GENERAL_TRUTH.match(storage.text):
        return False
    if ": " in before or sentence.kind == "header":
        return True
    is_phrase = " " in storage.match[0]
    if storage.is_specific and (is_phrase or _IN_USE.search(before)):
        return True
    titles = (title for _, title in sentence.section.headings)
    return len(storage.text) < 80 and any(map(_OF_STORAGE.search, titles))


def _names_a_baseline(storage: Mention, baselines: Sequence[str]) -> bool:
    """Say whether it is in a name like "Legacy NFS", which is not where the other runs wrote."""
    start = storage.match.start()
    cell = storage.before(40) + re.split("[;:]", storage.text[start : start + 40])[0]
    return storage.sentence.kind in ("header", "row") and cell.strip() in baselines


def storage_names(statements: Statements, baselines: Sequence[str]) -> list[str]:
    """List the kinds of storage that the page names for its own runs."""
    kinds = dict.fromkeys(
        names.storage_name(mention.match)
        for mention in statements.find(STORAGE)
        if mention.is_specific and not _names_a_baseline(mention, baselines)
    )
    # "NVMe" adds nothing to "one NVMe drive".
    return [kind for kind in kinds if not any(kind in other for other in kinds if other != kind)]


def rated_bandwidth(statements: Statements, kinds_of_storage: int) -> float | None:
    """Return the most bytes a second that the page says its storage can give."""
    rates: list[float] = []
    for statement in filter(_may_rate_storage, statements.in_scope):
        text = statement.text
        drives = re.search(r"(?i)(\d{1,3}) ?x? (?:\w{1,8} ){0,2}(?:nvme|ssd|drive)", text)
        count = int(drives[1]) if drives and re.search(r"(?i)\beach\b|per drive", text) else 1
        bandwidths = (figure for figure in figures_in(text) if figure.dimension == "bandwidth")
        rates += [figure.value * count for figure in bandwidths]
        rates += [int(link[1]) * 1e9 / 8 for link in _ETHERNET.finditer(text)]
    # With more kinds of storage than ratings, a row may be from one that has none.
    if not any(rates) or len(rates) < kinds_of_storage - 1:
        return None
    return max(rates)


def _may_rate_storage(statement: Statement) -> bool:
    """Say whether a bandwidth in the statement would be the whole storage's, and not a result."""
    text, sentence = statement.text, statement.sentence
    names_storage = STORAGE.search(text) or re.search(r"(?i)\b(?:storage|disk)\b", text)
    under_its_title = STORAGE.search(sentence.section.title) and _RATED.match(text)
    if not (names_storage or under_its_title):
        return False
    if statement.in_result_table or (sentence.kind == "row" and ";" in text):
        return False
    if _ACHIEVED.search(text) or re.search(r"(?i)per (?:node|gpu|client|host|work)", text):
        return False
    # "26 GB/s from NVMe" is a result, unless it is called a rating or a time stands beside it.
    is_rating = _RATED.search(text) or _TIME.search(text) or ":" in text
    return bool(is_rating) or not statement.is_result
