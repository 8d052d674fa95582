"""The documents that commands read back."""

from checkpace._core.documents.plan import Plan
from tests.fuzz.campaign import ROOT, target


@target(lambda: [(ROOT / "tests/samples/plan-v1.json").read_bytes()], name="plan.json")
def plan(path):
    Plan._load(path)
