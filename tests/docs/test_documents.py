"""docs/documents.md has every kind of document, and names only keys and values that exist."""

import json
import re
from collections import defaultdict

from checkpace._core.documents.kinds import KINDS
from tests.docs.pages import ROOT, rows


def test_its_keys_are_in_the_schemas():
    named, kinds = defaultdict(set), []
    for first, *cells in rows(ROOT / "docs/documents.md"):
        kinds = re.findall(r"`(.*?)`", first) or kinds
        paths = re.findall(r"`([a-z][\w.<>]*)`", " ".join(cells))
        for kind in kinds:
            named[kind] |= {key for path in paths for key in path.split(".") if "<" not in key}
    assert named.keys() == KINDS.keys()
    for kind, keys in named.items():
        schema = json.dumps(KINDS[kind].model_json_schema())
        assert {key for key in keys if f'"{key}"' not in schema} == set(), kind
