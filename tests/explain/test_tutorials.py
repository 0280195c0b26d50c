import doctest
import re
import runpy
import sys
from pathlib import Path

import pytest
from support import ROOT

DOCS = ROOT / "docs"
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


@pytest.mark.parametrize("page", ["tutorial.md", "own-compiler.md"])
def test_the_commands_print_what_the_page_says(page, cli, capsys, monkeypatch):
    text = (DOCS / page).read_text()
    for code, name in re.findall(
        r"```python\n(# (\S+)\n.*?)```", text + (DOCS / "tutorial.md").read_text(), re.S
    ):
        Path(name).write_text(code)
    sessions = "".join(re.findall(r"```console\n(.*?)```", text, re.S))
    commands = re.findall(r"^\$ (hlow|python) (.*?)(?: > (\S+))?\n((?:[^$].*\n|\n)*)", sessions, re.M)
    assert len(commands) == len(re.findall(r"^\$ ", text, re.M)) > 2
    for program, arguments, output, expected in commands:
        if program == "hlow":
            printed = cli(arguments)
        else:
            monkeypatch.setattr(sys, "argv", arguments.split())
            runpy.run_path(sys.argv[0])
            printed = capsys.readouterr().out
        if output:
            Path(output).write_text(printed)
        else:
            assert doctest.OutputChecker().check_output(expected, printed, FLAGS), f"{arguments}\n{printed}"
