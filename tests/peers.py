"""A client written from docs/protocols.rst, which calls a server directly, and only when it is told to."""

import json
import secrets

from fuzzing import ask


def by_header(request):
    return request.headers.get("X-User")


class Peer:
    """Without an ``id`` it has a random one. The server's ``authenticate`` is `by_header`, or anonymous."""

    def __init__(self, server, user="alice", id=None, **fields):
        self._server, self._user = server, user
        run = secrets.token_hex(6)
        self.id = id or secrets.token_hex(6)
        self.fields = {"client": self.id, "stream": run, "run": run, "chosen": bool(id), **fields}
        self.greeting = self.post(poll=False)
        if "session" in self.greeting:
            self.fields["session"] = self.greeting["session"]
            self.post(poll=False)

    def post(self, *messages, **fields):
        body = json.dumps({**self.fields, "messages": messages, **fields}).encode()
        return ask(self._server, body, HTTP_PREFER="wait=0", HTTP_X_USER=self._user)[1]

    def fetch(self):
        """The bodies of the next messages. Sets ``held`` and ``missed``."""
        answer = self.post()
        self.fields["cursor"], self.missed = answer["cursor"], answer.get("missed", False)
        self.held = answer["messages"]
        return [message.get("body") for message in self.held]

    def answer(self, **fields):
        """Acknowledge what the last `fetch` brought."""
        self.post(*({"type": "ack", "id": each["id"], **fields} for each in self.held), poll=False)

    def drain(self):
        bodies = self.fetch()
        self.answer()
        return bodies

    def close(self):
        self.post(bye=True, poll=False)

    def leave_page(self):
        self.post(bye=True, chosen=True, poll=False)


class Reader:
    """A subscriber of one topic, which asks when it is told to."""

    def __init__(self, server, topic="t", user="alice", **wanted):
        self._server, self._user, self.wanted = server, user, {"topic": topic, **wanted}

    def read(self):
        """The new messages' bodies, with "missed" where that comes."""
        body = json.dumps({"run": "r", "subscribe": [self.wanted]}).encode()
        environ = {"QUERY_STRING": "simpleio=subscribe", "HTTP_PREFER": "wait=0", "HTTP_X_USER": self._user}
        got, self.messages = [], []
        for part in ask(self._server, body, **environ)[1]["parts"]:
            self.wanted["since"], self.messages = part["position"], part.get("messages", [])
            got += ["missed"] * part.get("missed", False) + [each["body"] for each in self.messages]
        return got
