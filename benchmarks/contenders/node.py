"""The JavaScript client in Node, with the same server as the Python one."""

import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import simpleio

from ..bodies import numbered
from ..processes import gunicorn
from ..trials import CheckFailed, Unavailable
from . import ours
from .interface import End, Pair
from .remote import RemoteEnd


class NodeEnd(End):
    """Bursts are timed in Node."""

    def __init__(self, process: Any) -> None:
        super().__init__()
        self._process = process

    def call(self, method: str, argument: Any = None) -> Any:
        print(json.dumps([method, argument]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise CheckFailed("Node ended")
        return json.loads(line)

    def send_all(self, bodies: Sequence[Any]) -> None:
        self.call("burst", bodies)

    def burst(self, template: Any, count: int) -> float:
        return float(self.call("burst", numbered(template, count)))

    def check(self, template: Any, count: int) -> None:
        self._bodies = self.call("take")
        super().check(template, count)


def _no_request(body: Any) -> Any:
    raise NotImplementedError("the pipe to Node would be timed too")


def version() -> str:
    if not shutil.which("node"):
        raise Unavailable("Node is not installed")
    return subprocess.check_output(["node", "--version"], text=True).strip().removeprefix("v")


@contextmanager
def start() -> Iterator[Pair]:
    module = Path(simpleio.__file__).resolve().with_name("simpleio.js").as_uri()
    with gunicorn(f"{ours.__name__}:application()") as served:
        command = ["node", str(Path(__file__).with_suffix(".mjs")), module, served.url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            try:
                near, far = NodeEnd(process), RemoteEnd(served.url)
                far.call("address", near.call("greet"), False)
                yield Pair(near, far, _no_request)
            finally:
                process.kill()
