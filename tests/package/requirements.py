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
    """The base install and each extra for users, without the extras that they include."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = {"base": project["dependencies"]} | project["optional-dependencies"]
    return {
        group: [each for each in map(Requirement, texts) if each.name != project["name"]]
        for group, texts in listed.items()
        if group != "dev"
    }


def floor(requirement):
    return next((Version(e.version) for e in requirement.specifier if e.operator == ">="), None)


if __name__ == "__main__":
    wanted = {each.name: floor(each) for group in sys.argv[1:] for each in groups()[group]}
    print("Testing with", ", ".join(f"{name} {version(name)}" for name in wanted))
    newer = [name for name in wanted if Version(version(name)) != wanted[name]]
    # The oldest releases have no wheels for later Pythons.
    if newer and sys.version_info[:2] == (3, 11):
        sys.exit(f"Not at the floor in pyproject.toml: {', '.join(newer)}. Raise it to the above.")
