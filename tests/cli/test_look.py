"""What every command shares: its width, its flags and the form of its errors."""

import re
import shlex
import subprocess
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from checkpace._cli import commands
from checkpace._cli.flags import build_command
from checkpace._cli.main import app
from checkpace._report import layout

COMMANDS = {name: build_command(name) for name in commands.COMMANDS}


def run(*words):
    return CliRunner().invoke(app, words, prog_name="checkpace", catch_exceptions=False)


def widest(text):
    return max(map(len, text.splitlines()))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_and_has_an_example_and_every_flag(name):
    text = run(name, "--help").stdout
    assert widest(text) <= 80
    assert f"\n  checkpace {name} " in text
    assert all(
        flag in text for param in COMMANDS[name].params for flag in param.opts if "-" in flag
    )
    assert f"\n  {name} " in (root := run("--help").stdout)
    assert widest(root) <= 80
    assert "...\n" not in root.partition("\n")[2]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_wrong_flag_is_refused_alike(name):
    result = run(name, "--outptu", "x")
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(
        rf"(?s)\S+ No such flag.*--outptu.*\nFor help: checkpace {name} --help\n", result.stderr
    )
    assert widest(result.stderr) <= 80


def test_a_flag_takes_the_same_kind_of_value_everywhere():
    kinds = defaultdict(set)
    for command in COMMANDS.values():
        for param in command.params:
            if param.param_type_name == "option":
                kinds[max(param.opts, key=len)].add(param.metavar)
    # A server's snapshot cannot go to a bucket.
    assert kinds.pop("--storage") == {"LOCATION", "FOLDER"}
    assert {flag: found for flag, found in kinds.items() if len(found) > 1} == {}


@given(st.lists(st.text("ab-,/ '\"$\\", min_size=1, max_size=90), min_size=1, max_size=8))
def test_a_wrapped_command_is_the_same_to_a_shell(words):
    line = layout.command(shlex.join(["printf", "%s|", *words]))
    assert subprocess.check_output(["sh", "-c", line], text=True) == "|".join(words) + "|"


def test_a_long_command_is_wrapped_before_its_flags():
    lines = layout.command("checkpace plan " + "--restore-tier 30m=20s " * 9).splitlines()
    assert max(map(len, lines)) <= 80
    assert {line.split()[0] for line in lines[1:]} == {"--restore-tier"}
