"""python -m benchmarks [NAME...]: run them, and exit 1 if any misses its target."""

import sys
from importlib import import_module

from benchmarks.harness import Results

NAMES = (
    "speed",
    "backtest",
    "job_logs",
    "coverage",
    "false_alarms",
    "costs",
    "saves",
    "store_memory",
    "callbacks",
    "scale",
    "soak",
    "pacing",
    "notices",
    "drills",
    "trigger",
    "review_speed",
    "experiment",
    "audit",
    "fuzz",
)


def main():
    results = Results()
    for name in sys.argv[1:] or NAMES:
        if name not in NAMES:
            sys.exit(f"No benchmark is named {name}. Choose from: {', '.join(NAMES)}")
        print(name)
        import_module(f"benchmarks.{name}").run(results)
    sys.exit(bool(results.missed))


if __name__ == "__main__":
    main()
