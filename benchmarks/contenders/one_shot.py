"""Servers of one-shot commands, each in its own process: the wrangler, and the least that could answer."""

import socket
import socketserver
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from simpleio.wrangler import ClientWrangler

from ..processes import HOST, free_port, program, wait_listening

COMMAND = b"event: oneShotCommand\ndata: ping\n\n"
REPLY = b"event: replySuccess\ndata: ping\n\n"


class _Reply(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        if self.request.recv(65536):
            self.request.sendall(REPLY)


class _Bare(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN


def _serve_wrangler(port: int) -> None:
    wrangler = ClientWrangler()
    signals = wrangler.signals
    signals.one_shot_command.connect(lambda _, lines, send_success, send_error: send_success(lines))
    signals.fire_and_forget.connect(lambda _, lines: None)
    signals.app_connect.connect(
        lambda _, lines, sse, drop_connection: sse.signals.event.connect(
            lambda sse, event: sse.send_event(event.data)
        )
    )
    wrangler.listen((HOST, port))
    threading.Event().wait()


@contextmanager
def start(kind: str) -> Iterator[tuple[str, int]]:
    """``kind`` is ``"wrangler"`` or ``"bare"``."""
    port = free_port()
    with program([sys.executable, "-m", __name__, kind, str(port)]) as process:
        wait_listening(process, port)
        yield HOST, port


if __name__ == "__main__":
    if sys.argv[1] == "bare":
        _Bare((HOST, int(sys.argv[2])), _Reply).serve_forever()
    _serve_wrangler(int(sys.argv[2]))
