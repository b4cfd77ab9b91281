"""What must hold for any bytes at all. hypothesis drives these, and so can a coverage-guided fuzzer."""

import asyncio
import contextlib
import io
import json

import simpleio
from simpleio.client.events import event_bodies
from simpleio.protocol.bodies import Codec
from simpleio.protocol.formats import WIRES
from simpleio.protocol.messages import Ack, Envelope, Request, RequestAdditions
from simpleio.wrangler import SSEParser


def echoing_server():
    server = simpleio.Server("memory://", authenticate=lambda request: "user", offline_after=0.05, hold=0.02)
    server.on()(lambda message: message.body)
    return server


def ask(server, body, **environ):
    """Gives the status, which is never a 5xx, and the answer, which is JSON."""
    environ = {
        "REQUEST_METHOD": "POST",
        "CONTENT_TYPE": "application/json",
        "CONTENT_LENGTH": str(len(body)),
        "wsgi.input": io.BytesIO(body),
        **environ,
    }
    statuses = []
    answer = json.loads(b"".join(server(environ, lambda line, headers: statuses.append(int(line[:3])))))
    assert statuses[0] == 200 or (400 <= statuses[0] < 500 and answer["error"])
    return statuses[0], answer


def ask_asgi(server, chunks, method="POST", query=b"", headers=()):
    """As `ask`, but the answer may be a stream, each of whose events is JSON. Gives the status."""
    headers = {b"content-type": b"application/json", **dict(headers)}
    scope = {"type": "http", "method": method, "query_string": query, "headers": [*headers.items()]}
    parts = [{"type": "http.request", "body": chunk, "more_body": True} for chunk in chunks]
    parts.append({"type": "http.request"})
    sent = []

    async def receive():
        return parts.pop(0) if parts else await asyncio.Future()

    async def send(message):
        sent.append(message)

    asyncio.run(asyncio.wait_for(server.asgi(scope, receive, send), 30))
    start, *rest = sent
    status, bodies = start["status"], [part["body"] for part in rest]
    assert [part.get("more_body", False) for part in rest] == [True] * (len(rest) - 1) + [False]
    if dict(start["headers"])[b"content-type"] == b"text/event-stream":
        bodies = event_bodies(bodies, 1 << 20)
    answers = [json.loads(body) for body in bodies]
    assert answers and (status == 200 or (400 <= status < 500 and answers[0]["error"]))
    return status


def read_response(data):
    """Whatever is accepted can be handled, and acknowledged."""
    request = Request("1", [Envelope("s.1")], [], RequestAdditions())
    for wire in WIRES.values():
        with contextlib.suppress(simpleio.ProtocolError):
            envelopes = wire.decode_response(data, request).envelopes
            acks = [Ack(envelope.id) for envelope in envelopes]
            wire.encode_request(Request("1", [], acks, RequestAdditions()))
            for envelope in envelopes:
                with contextlib.suppress(simpleio.Error):
                    Codec(1000).decode(envelope.body)


def parse_events(data):
    whole, parser = SSEParser().feed(data), SSEParser()
    assert [event for at in range(0, len(data), 3) for event in parser.feed(data[at : at + 3])] == whole


def read_events(data, size):
    """The client gets the same events however the bytes are split, and an error never alters one."""

    def read(chunks):
        bodies = []
        try:
            for body in event_bodies(chunks, 1 << 20):
                bodies.append(body)
        except (simpleio.ProtocolError, simpleio.TransportError):
            return bodies, False
        return bodies, True

    (whole, ended), (split, split_ended) = read([data]), read(in_pieces(data, size))
    assert ended == split_ended and split[: len(whole)] == whole and (split == whole or not ended)
    for body in split:
        read_response(body)


def in_pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]
