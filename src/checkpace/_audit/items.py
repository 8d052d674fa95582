"""Describe the nine items that a benchmark must disclose before it can be rebuilt."""

from typing import NamedTuple


class ItemHelp(NamedTuple):
    """These sentences say what an item needs, what its absence hides, and how to ask for it."""

    needs: str
    hides: str
    question: str


ITEMS = {
    "model": ItemHelp(
        "The model and its parameter count.",
        "The result may be for a model far smaller than yours.",
        "Which model was it, and with how many parameters?",
    ),
    "checkpoint_size": ItemHelp(
        "The bytes saved or restored.",
        "Time follows the bytes moved, and precision alone changes those fourfold.",
        "How many bytes is each checkpoint?",
    ),
    "hardware": ItemHelp(
        "The accelerators' type, count and nodes.",
        "One GPU avoids the coordination and the shared links that slow many.",
        "Which accelerators, how many, and on how many nodes?",
    ),
    "engine": ItemHelp(
        "The engine, its version and its configuration.",
        "An old or untuned engine makes the baseline slow, and so the multiple large.",
        "Which engine and version, and with which flags, on each side?",
    ),
    "clocks": ItemHelp(
        "The events on which each clock starts and stops.",
        "One side may stop before the work is done, or start after part of it.",
        "On which event does each clock start, and on which does it stop?",
    ),
    "baseline": ItemHelp(
        "The baseline and its hardware.",
        "Any multiple can be had by choosing a slow enough baseline.",
        "What exactly is the baseline, and did it run on the same hardware and storage?",
    ),
    "storage": ItemHelp(
        "The device or service that held the checkpoint.",
        "A read from memory or a warm cache is many times as fast as one from shared storage.",
        "Where was the checkpoint stored, at what bandwidth, and was the cache cold?",
    ),
    "runs": ItemHelp(
        "The number of runs and their spread.",
        "The figure may be the best of several, and the gap no larger than the noise.",
        "How many runs stand behind each figure, and what were the fastest and the slowest?",
    ),
    "after_restore": ItemHelp(
        "The workload's performance after the restore.",
        "A quick restore may leave the workload slow while it pages in or warms up.",
        "What were throughput and latency just after the restore, against a normal start?",
    ),
}
