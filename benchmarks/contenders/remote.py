"""Drives an `End` that lives in a web server's worker."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import requests

from ..trials import PATIENCE, CheckFailed
from .interface import End

App = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]
AsgiApp = Callable[[Any, Any, Any], Awaitable[None]]

PATH = "/control"


def controlled(end: object, app: App | None = None) -> App:
    """A WSGI application that answers a `RemoteEnd`, and passes all other requests to ``app``."""

    def application(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        if app is not None and environ["PATH_INFO"] != PATH:
            return app(environ, start_response)
        method, arguments = json.load(environ["wsgi.input"])
        try:
            answer = {"result": getattr(end, method)(*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        start_response("200 OK", [("Content-Type", "application/json")])
        return [json.dumps(answer).encode()]

    return application


def controlled_asgi(end: object, app: AsgiApp) -> AsgiApp:
    """Likewise for ASGI. A plain method runs on a thread."""

    async def control(receive: Any, send: Any) -> None:
        events = [await receive()]
        while events[-1].get("more_body"):
            events.append(await receive())
        name, arguments = json.loads(b"".join(event["body"] for event in events))
        try:
            if inspect.iscoroutinefunction(method := getattr(end, name)):
                answer = {"result": await method(*arguments)}
            else:
                answer = {"result": await asyncio.to_thread(method, *arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        body = json.dumps(answer).encode()
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def application(scope: Any, receive: Any, send: Any) -> None:
        await (control(receive, send) if scope["path"] == PATH else app(scope, receive, send))

    return application


class RemoteEnd(End):
    """Stands for the `End` behind ``url``. Each call runs, and is timed, in a thread of that process."""

    def __init__(self, url: str) -> None:
        self._url = url + PATH

    def call(self, method: str, *arguments: Any) -> Any:
        with requests.Session() as http:
            http.trust_env = False
            response = http.post(self._url, json=[method, arguments], timeout=3 * PATIENCE)
        response.raise_for_status()
        answer = response.json()
        if "error" in answer:
            raise CheckFailed(f"on the server, {answer['error']}")
        return answer["result"]

    def send_all(self, bodies: Sequence[Any]) -> None:
        self.call("send_all", bodies)

    def burst(self, template: Any, count: int) -> float:
        return float(self.call("burst", template, count))

    def trickle(self, template: Any, count: int, gap: float) -> list[float]:
        return list(self.call("trickle", template, count, gap))

    def flow(self, template: Any, count: int, gap: float) -> list[float]:
        return list(self.call("flow", template, count, gap))

    def check(self, template: Any, count: int) -> None:
        self.call("check", template, count)

    def arrival_times(self, template: Any, count: int) -> list[float]:
        return list(self.call("arrival_times", template, count))

    def burst_in_threads(self, template: Any, count: int, threads: int) -> float:
        return float(self.call("burst_in_threads", template, count, threads))

    def check_in_any_order(self, template: Any, count: int) -> None:
        self.call("check_in_any_order", template, count)

    def memory(self) -> int:
        return int(self.call("memory"))
