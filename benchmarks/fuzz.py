"""Every parser, fuzzed by its coverage: each input is read or refused, within the caps."""

import shutil
import tempfile
from importlib.util import find_spec

from tests.fuzz import campaign

EACH_S = 15
SLOW_S = {"reports": 60}


def run(results):
    if not find_spec("atheris"):
        results.skip("fuzzing", "Atheris is built for Linux on x86-64 only")
        return
    folder, tallies = tempfile.mkdtemp(prefix="checkpace-fuzz-"), {}
    print(f"  {'target':<24}{'tried':>10}{'read':>10}{'refused':>10}{'failed':>10}")
    for group in campaign.groups():
        limit = f"-max_total_time={SLOW_S.get(group, EACH_S)}"
        for name, tally in campaign.launch(folder, campaign.names(group), limit).items():
            counts = (tally.tried, tally.read, tally.refused, tally.failed)
            print(f"  {name:<24}" + "".join(f"{count:>10,}" for count in counts), flush=True)
            tallies[name] = tally
    failed = sum(tally.failed for tally in tallies.values())
    caps = "{timeout} s or {rss_limit_mb} MiB".format(**campaign.CAPS)
    results.add(f"inputs that crashed, or took over {caps}", failed, at_most=0)
    if failed:
        print(f"  The inputs that failed are in {folder}, with their tracebacks.")
    else:
        shutil.rmtree(folder)
