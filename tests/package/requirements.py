"""What pyproject.toml asks for.

`python -m tests.package.requirements GROUP...` fails unless each package of those groups is
installed at its oldest allowed release. A resolver takes a newer one without a word.
"""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def groups():
    """Return the requirements of the base install and of each extra, without nested extras."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = {"base": project["dependencies"]} | project["optional-dependencies"]
    return {
        group: [needed for needed in map(Requirement, texts) if needed.name != project["name"]]
        for group, texts in listed.items()
        if group != "dev"
    }


def floor(requirement):
    floors = [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="]
    return floors[0] if floors else None


if __name__ == "__main__":
    wanted = {needed.name: floor(needed) for group in sys.argv[1:] for needed in groups()[group]}
    print("Testing with", ", ".join(f"{name} {version(name)}" for name in wanted))
    newer = [name for name in wanted if Version(version(name)) != wanted[name]]
    # The oldest releases have no wheels for later Pythons.
    if newer and sys.version_info[:2] == (3, 11):
        sys.exit(f"Not at the floor in pyproject.toml: {', '.join(newer)}. Raise it to the above.")
