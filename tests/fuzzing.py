"""What must hold for any bytes at all. hypothesis drives these, and so can a coverage-guided fuzzer."""

import asyncio
import contextlib
import io
import json
import sqlite3

import simpleio
from simpleio.client.http.events import event_bodies
from simpleio.protocol import ids
from simpleio.protocol.bodies.codec import Codec
from simpleio.protocol.formats import WIRES
from simpleio.protocol.messages import Ack, Envelope, Request, RequestAdditions
from simpleio.wrangler import SSEParser


def echoing_server():
    server = simpleio.Server("memory://", authenticate=lambda request: "user", offline_after=0.05, hold=0.02)
    server.on()(lambda message: message.body)
    return server


def ask(server, body, damaged=False, **environ):
    """Gives the status, which is a 5xx only if the store is ``damaged``, and the answer, which is JSON."""
    environ = {
        "REQUEST_METHOD": "POST",
        "CONTENT_TYPE": "application/json",
        "CONTENT_LENGTH": str(len(body)),
        "wsgi.input": io.BytesIO(body),
        **environ,
    }
    statuses = []
    data = b"".join(server(environ, lambda line, headers: statuses.append(int(line[:3]))))
    # A wrong byte inside a recorded reply's text spoils that reply, and leaves the response readable.
    answer = json.loads(data.decode(errors="replace" if damaged else "strict"))
    if damaged and statuses[0] == 503:
        assert "damaged" in answer["error"]
    else:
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
    else:
        bodies = [b"".join(bodies)]
    answers = [json.loads(body) for body in bodies]
    assert answers and (status == 200 or (400 <= status < 500 and answers[0]["error"]))
    return status


class Run:
    """One run of a client, which makes a request when it is told to."""

    def __init__(self, server, client="c", run="r", damaged=False):
        self._server, self._damaged = server, damaged
        self.fields = {"client": client, "stream": run, "run": run, "chosen": True}
        self.fields["session"] = self.post(poll=False).get("session")
        self.post(poll=False)

    def post(self, *messages, **fields):
        body = json.dumps({**self.fields, "messages": messages, **fields}).encode()
        return ask(self._server, body, self._damaged, HTTP_PREFER="wait=0")[1]


def splice(data, at, cut, new):
    at %= len(data) + 1
    return data[:at] + new + data[at + cut :]


def read_id(id):
    """The three parsers agree."""
    token, number = ids.split(id)
    assert ids.sequence(id, token) == number and ids.numbers([id]) | {0} == {number, 0}


def converse(store, moves):
    """Acks of real messages and changed copies of real cursors never keep a later message from its client."""
    with contextlib.closing(simpleio.Server(store, authenticate=lambda request: "user")) as server:
        server.on()(lambda message: dict(message.headers))
        runs, cursor = [Run(server, "a"), Run(server, "b")], "s.1"
        sent = server.send_many("user", range(3))
        for number, (who, move, *details) in enumerate(moves):
            run = runs[who]
            if move == "send":
                sent.append(server.send("user", client=details[0]))
            elif move == "restart":
                runs[who] = Run(server, run.fields["client"], f"r{number}")
            elif move == "ack":
                which, change, fields = details
                run.post({"type": "ack", "id": splice(sent[which % len(sent)].id, *change), **fields})
            elif move == "poll":
                cursor = run.post(cursor=splice(cursor, *details[0]), **details[1]).get("cursor", cursor)
            else:
                run.post({"type": "user", "id": f"{run.fields['stream']}.{number + 1}", **details[0]})
        for delivery in sent:
            with contextlib.suppress(simpleio.Error, TimeoutError):
                delivery.result(0)
        server.mailbox("user").peek(), server.mailbox("user").failed()
        later, run = server.send("user", "later"), Run(server, "a", "last")
        assert later.id in [message["id"] for message in run.post()["messages"]]


RECORDS = [("records", "state"), ("entries", "entry"), ("notes", "value")]


def read_damaged(path, table, column, row, change):
    """Whatever becomes of one stored record, its user gets at worst a StoreError, and others go on."""

    def open_server():
        server = simpleio.Server(f"sqlite:///{path}", authenticate=simpleio.server.anonymous)
        server.on()(lambda message: "reply")
        return contextlib.closing(server)

    up = {"type": "user", "id": "r.1"}
    with open_server() as server:
        run = Run(server)
        sent = server.send_many("c", [0, 1, "x" * 2000], "event", headers={"a": "b"})
        acks = [{"type": "ack", "id": each.id, "error": "no"} for each in sent]
        run.post(up, acks[0], {**acks[1], "outcome": "passed"})
        cursor = run.post()["cursor"]
    with contextlib.closing(sqlite3.connect(path)) as file, file:
        records = file.execute(f"SELECT {column} FROM {table} ORDER BY 1").fetchall()
        [record] = records[row % len(records)]
        file.execute(f"UPDATE {table} SET {column} = ? WHERE {column} = ?", [splice(record, *change), record])
    with open_server() as server:
        run, mailbox = Run(server, damaged=True), server.mailbox("c")
        run.post(up), run.post(), run.post(acks[2], cursor=cursor)
        for use in (mailbox.status, mailbox.peek, mailbox.retry, lambda: server.send("c"), mailbox.drop):
            with contextlib.suppress(simpleio.StoreError, simpleio.QueueFull):
                use()
        run.post(bye=True)
        assert Run(server, "bystander").post(up)["messages"][0]["body"] == "reply"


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
