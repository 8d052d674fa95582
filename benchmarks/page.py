"""docs/benchmarks.md, from the documents in benchmarks/results."""

import textwrap
from pathlib import Path

from checkpace._core.documents.bench import MACHINE, Bench
from checkpace._core.documents.serve import BenchServe
from checkpace._report import bench as training
from checkpace._report import measured
from checkpace._report import serve as serving

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "benchmarks/results", ROOT / "docs/benchmarks.md"
INTRODUCTION = """\
What a checkpoint costs with checkpace and with other engines, and a server's cold start against its
restore. `python -m benchmarks costs` runs [`checkpace bench`](bench.md) and
[`checkpace bench-serve`](bench-serve.md), and writes this page from their documents, which are in
`benchmarks/results/` with every sample. It takes about an hour. The machine is a shared virtual
one with no GPU, and no figure is an MLPerf result. [Validation](validation.md) has the rest."""
OTHERS = {
    "many-tensors": "10,000 small tensors",
    "tiny": "A checkpoint of 13 MB",
    "s3": "GPT-2 to an S3 server (SeaweedFS on the same machine)",
}
NOTES = {
    "targets": "On a CPU, a blocked save is one copy at the memory's speed, for checkpace and for "
    "dcp-async alike, which leaves little to win ([but see this setting](store.md#saving)). A "
    "durable save includes that copy and shares both cores with the steps, while the plain write "
    "has the machine to itself. So the faster the disk, the further a save is from the plain write "
    "and the further ahead of dcp-async. This disk's speed varies fivefold with the virtual "
    "machine's host, and the intervals do not include that.",
    "many-tensors": "The other engines' times include turning the state into a flat dict of "
    "tensors and back, which flatters checkpace here.",
    "tiny": "At this size fixed costs decide: checkpace syncs each stage of its commit, and "
    "imports DCP.",
    "s3": "The server shares the two cores with the steps, which is why a save adds so much.",
}
LIMITS = {"blocked_s": "copy_s", "durable_s": "write_s", "load_s": "read_s"}
# Cases can be measured one at a time, so each may come from another machine.
CASE_BY_CASE = ("Model", "Size", "Hardware", "Engines", "Baseline", "Storage", "Runs", "Restored")


def bench(name):
    return Bench._load(RESULTS / f"{name}.json")


def targets(document):
    """The name, the ratio and the bound of each."""

    def ours(clock, against):
        (found,) = (
            each
            for each in document.comparisons
            if (each.name, each.clock, each.against) == ("checkpace", clock, against)
        )
        return found

    def theirs(clock, *engines):
        found = max((ours(clock, each) for each in engines), key=lambda each: each.ratio)
        turned = {"name": found.against, "against": found.name, **dict(measured.inverse(found))}
        return found.model_copy(update=turned)

    loaders = ("torch-save", "safetensors", "dcp", "dcp-async")
    return [
        ("Blocked, ours over a plain copy", ours("blocked_s", MACHINE), {"at_most": 1.3}),
        ("Blocked, dcp-async over ours", theirs("blocked_s", "dcp-async"), {"at_least": 1.2}),
        ("Durable, ours over a plain write", ours("durable_s", MACHINE), {"at_most": 1.3}),
        ("Durable, dcp-async over ours", theirs("durable_s", "dcp-async"), {"at_least": 1.5}),
        ("Load, ours over a plain read", ours("load_s", MACHINE), {}),
        (
            "Load, the best of torch-save, safetensors and DCP over ours",
            theirs("load_s", *loaders),
            {"at_least": 1.3},
        ),
    ]


def medians(document, found):
    def one(name):
        if name == MACHINE:
            return getattr(document.limits[0], LIMITS[found.clock])
        return next(getattr(e, found.clock) for e in document.results if e.engine == name)

    return " / ".join(f"{one(name).median:.3f} s" for name in (found.name, found.against))


def target_rows(document):
    for name, found, bound in targets(document):
        low, high = bound.get("at_least", 0), bound.get("at_most", float("inf"))
        verdict = "Met" if low <= found.ratio <= high else "**Missed**"
        verdict += "" if (low <= found.low) == (found.high <= high) else ", within the noise"
        wanted = "".join(f"{kind.replace('_', ' ')} {each}" for kind, each in bound.items())
        yield {
            "Ratio of medians": name,
            "Medians": medians(document, found),
            "Measured": measured.times(found),
            "Target": wanted,
            "Verdict": verdict * bool(bound),
        }


def wrapped(text, first="", rest=""):
    keep = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, 100, initial_indent=first, subsequent_indent=rest, **keep)


def table(rows):
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, ["---"] * len(names), *([row[name] for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def bullets(entries):
    texts = ((label, " ".join(sentences)) for label, sentences in entries)
    return "\n".join(wrapped(f"**{label}.** {text}", "- ", "  ") for label, text in texts if text)


def section(title, document, headline, blocks, remarks, items=None):
    stated = [each for each in measured.disclosure_notes(document) if not items or each[0] in items]
    # The advice in a finding is for whoever runs the command.
    found = [
        (f"Finding `{e.code}`", [e.message.partition(". ")[0] + "."]) for e in document.findings
    ]
    yield f"## {title}"
    yield wrapped(" ".join(headline))
    yield from map(table, blocks)
    yield bullets([*remarks, *stated, *found])
    yield "Measured with:"
    yield f"    {document.command}"


def of_training(title, document, items=None, *notes):
    blocks = training.blocks(document, document.inputs.storages[0])
    remarks = training.remarks(document)
    return section(title, document, [*training.headline(document), *notes], blocks, remarks, items)


def text():
    main, serve = bench("gpt2"), BenchServe._load(RESULTS / "serve.json")
    others = {title: bench(name) for name, title in OTHERS.items()}
    worse = [(title, training.worse(each)) for title, each in {"GPT-2": main, **others}.items()]
    parts = ["# Benchmarks", INTRODUCTION, "## Where checkpace came out worse", bullets(worse)]
    parts += ["## The store's targets, on GPT-2", table(list(target_rows(main)))]
    parts.append(wrapped(NOTES["targets"]))
    parts += of_training("GPT-2 with AdamW", main)
    for name, title in OTHERS.items():
        parts += of_training(title, others[title], CASE_BY_CASE, NOTES[name])
    remarks = [("Worse", measured.worse_sentences(serve)), *serving.remarks(serve)]
    title = "A GPT-2 server under CRIU"
    parts += section(title, serve, serving.headline(serve), serving.blocks(serve), remarks)
    return "\n\n".join(parts) + "\n"
