"""The least that a round trip through ``requests`` costs: a prepared request, and an app that echoes it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import requests

from ..processes import gunicorn
from ..trials import PATIENCE
from .interface import Request


def application(environ: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
    body = environ["wsgi.input"].read()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


@contextmanager
def start() -> Iterator[Request]:
    """Gives a request function. There is no messaging here, and so no ``Pair``."""
    with gunicorn(f"{__name__}:application") as served, requests.Session() as http:
        http.trust_env = False
        prepared = requests.Request("POST", served.url).prepare()

        def request(body: Any) -> Any:
            prepared.body = json.dumps(body).encode()
            prepared.prepare_content_length(prepared.body)
            return json.loads(http.send(prepared, timeout=PATIENCE).content)

        yield request
