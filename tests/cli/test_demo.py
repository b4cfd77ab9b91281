import re
import subprocess
import sys

import pytest

import simpleio
from simpleio.cli import main


def demo(*arguments):
    command = [sys.executable, "-m", "simpleio", "demo", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.mark.slow
def test_the_default_lines():
    run = demo()
    assert run.returncode == 0, run.stderr
    assert len(re.findall(r"10,000 +10,000 +0 +0 +0\n", run.stdout)) == 2
    assert int(re.search(r"cuts: (\d+)", run.stdout)[1]) > 10


def test_a_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_bytes(b"\xef\xbb\xbfone\r\n\r\n" + "é".encode() * 200_000 + b"\r\nthree")
    assert re.search(r"down +3 +3 +0 +0 +0", demo(path).stdout)
    path.write_text("one", encoding="utf-16")
    run = demo(path)
    assert run.returncode == 2 and "not UTF-8" in run.stderr and "Traceback" not in run.stderr


def test_it_fails_when_the_promise_breaks(monkeypatch, tmp_path, capsys):
    send = simpleio.Server.send
    monkeypatch.setattr(simpleio.Server, "send", lambda *arguments: send(*arguments) and send(*arguments))
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    (tmp_path / "lines.txt").write_text("one\ntwo\n")
    assert main(["demo", str(tmp_path / "lines.txt")]) == 1
    assert re.search(r"down +2 +4 +0 +2 +0", capsys.readouterr().out)
