"""Follow one page in a scratch folder, as its reader would."""

import re
import shlex
import subprocess

from typer.testing import CliRunner

from checkpace._cli.main import app

_PROGRAMS = ("checkpace ", "python ", "examples/")
_REACHES_OUT = re.compile(r"\w://(?!127\.0\.0\.1)|\bcloud=\S+(?!\S)(?! cloud_endpoint=)")
_LIST_IT = "a test must not run this as it stands. Add it to tests/docs/listed.py"


class Reader:
    def __init__(self, patch):
        self.patch = patch
        self.names = {}
        """The page's Python blocks share these variables."""
        self.outputs = []

    def follow(self, block):
        ways = {"sh": self.command, "python": self.python, "text": self.expect}
        assert block.language in ways, f"{block.text}: {_LIST_IT}"
        ways[block.language](block.text)

    def command(self, line):
        assert line.startswith(_PROGRAMS), f"{line}: {_LIST_IT}"
        assert not _REACHES_OUT.search(line), f"{line}: {_LIST_IT}"
        # A command that needs no shell runs in this process, which saves the time of its imports.
        if line.startswith("checkpace ") and not re.search(r"[<>|&;*$]", line):
            done = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
            status = done.exit_code
        else:
            done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=240)
            status = done.returncode
        assert status == 0, f"{line}\n{done.stdout}{done.stderr}"
        self.outputs += [done.stdout, done.stderr]

    def python(self, code):
        assert not _REACHES_OUT.search(code), f"{code}: {_LIST_IT}"
        exec(code, self.names)

    def expect(self, text):
        """A text block is how an earlier command's answer, or its findings, begin."""
        printed = "\n".join(self.outputs)
        assert any(output.lstrip("\n").startswith(text) for output in self.outputs), printed
