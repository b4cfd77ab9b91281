"""What must hold for any bytes at all. hypothesis drives these, and so can a coverage-guided fuzzer."""

import contextlib
import io
import json

import simpleio
from simpleio.protocol.bodies import Codec
from simpleio.protocol.formats import WIRES
from simpleio.protocol.messages import Ack, Envelope, Request, RequestAdditions
from simpleio.wrangler import SSEParser


def echoing_server():
    server = simpleio.Server("memory://", authenticate=lambda request: "user", offline_after=0.05)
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
