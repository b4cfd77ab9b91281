"""Deep nesting is refused even in a program whose recursion limit is too high to protect its stack."""

import socket

import pytest
from support import PATIENCE, eventually

import simpleio
from simpleio.wrangler import one_shot_command

PRELUDE = """
import logging, sys, requests, simpleio
logging.disable()
sys.setrecursionlimit(10**6)
DEEP = b"[" * 400_000 + b"]" * 400_000
server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
server.on()(lambda message: message.body)
running = simpleio.serve(server)
"""


def test_encoding(programs):
    code = """
def nested(depth):
    body = 0
    for _ in range(depth):
        body = [body]
    return body

itself, twice = [], {}
itself.append(itself), twice.update(a=twice, b=twice)
server.on("loop")(lambda message: itself)
with simpleio.Client(running.url, json_default=lambda x: sorted(x) if type(x) is set else object()) as client:
    for body in itself, twice, nested(101), nested(400_000), object():
        for send in client.send, lambda body: client.send_many([body]):
            try:
                send(body)
            except simpleio.MessageTooLarge:
                print("refused")
    try:
        server.send("user", itself)
    except simpleio.MessageTooLarge:
        print("refused")
    assert "nested" in str(client.send(event="loop").exception(20))
    assert client.send(nested(100)).result(20) == nested(100)
    assert client.send({"a": ({2, 1}, 1.5), 1: None}).result(20) == {"a": [[1, 2], 1.5], "1": None}
"""
    assert programs.run(PRELUDE + code)[0] == "refused\n" * 11


@pytest.mark.slow
def test_requests(programs):
    code = """
def post(data):
    return requests.post(running.url, data, headers={"Content-Type": "application/json"}, timeout=20)

letters = b'{"type":"user","id":"1","body":%s},{"type":"user","id":"2","body":"[["}' % DEEP
acks = post(b'{"client":"a-client-with-a-long-name","messages":[%s]}' % letters).json()["messages"]
assert "nested" in acks[0]["error"] and acks[1]["body"] == "[[", acks
post(b'{"client":123456789012,"messages":[{"event":"e","data":%s}]}' % DEEP)
print(post(b'{"unknown":' + b'{"a":[' * 130_000).status_code)
"""
    assert programs.run(PRELUDE + code)[0] == "400\n"


@pytest.mark.slow
def test_responses(programs, scripted):
    deep = b"[" * 400_000 + b"]" * 400_000

    def script(exchange):
        if len(scripted.requests) == 1:
            exchange.raw(500, b'{"error":%s}' % deep)
        elif letters := exchange.of_type("user"):
            exchange.raw(
                200, b'{"messages":[{"type":"ack","id":"%s","body":%s}]}' % (letters[0]["id"].encode(), deep)
            )
        else:
            exchange.reply()

    scripted.script = script
    code = "client = simpleio.Client(sys.argv[1]).connect()\nprint(client.send(1).exception(20))"
    assert "nested more than 100 deep" in programs.run(PRELUDE + code, scripted.url)[0]


@pytest.mark.slow
def test_the_command_line_and_its_wrangler(programs, running, tmp_path):
    code = """
import sys, simpleio.cli
sys.setrecursionlimit(10**6)
sys.exit(simpleio.cli.main())
"""
    deep = "[" * 400_000 + "]" * 400_000
    send = programs.python(code, "send", "--json", running.url)
    assert "nested too deeply" in send.communicate(deep, PATIENCE)[1] and send.returncode > 0

    programs.python(code, "relay", "--json", running.url, "--listen", tmp_path / "relay")
    with socket.socket(socket.AF_UNIX) as probe:  # the file is there before the relay listens
        eventually(lambda: probe.connect_ex(str(tmp_path / "relay")) == 0)
    with pytest.raises(simpleio.RemoteError, match="nested too deeply"):
        one_shot_command(tmp_path / "relay", deep, PATIENCE)
