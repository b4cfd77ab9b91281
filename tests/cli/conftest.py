"""Two ways to run a command: in this process, and as a program."""

import json
import sys

import pytest

from simpleio.cli import main


@pytest.fixture
def run(capfd):
    def run(*arguments):
        capfd.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


@pytest.fixture
def start(programs):
    return lambda *arguments, **options: programs.piped(
        sys.executable, "-m", "simpleio", *arguments, **options
    )
