"""The contract of the server on every store, as raw HTTP and as several clients see it."""

import contextlib
import dataclasses
import io
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from wsgiref.util import setup_testing_defaults

import pytest
import requests
from support import (
    PATIENCE,
    PATIENT_CLIENT,
    Seen,
    eventually,
    on_every_store_and_driver,
    our_threads,
    user,
    watch,
)

import simpleio
from simpleio.client.timings import Timings as ClientTimings
from simpleio.server.rules import Timings

pytestmark = on_every_store_and_driver

JSON = {"Content-Type": "application/json", "Prefer": "wait=0"}
TOKENS = simpleio.server.bearer_tokens({"a": "alice", "b": "bob"})


def post(url, *messages, client="c", headers=None, **fields):
    body = {"client": client, "messages": messages, **fields}
    return requests.post(url, json=body, headers={**JSON, **(headers or {})}, timeout=PATIENCE)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@contextlib.contextmanager
def soon_offline(server):
    """A client whose last request is made in here is live for only a moment more."""
    runtime = server._runtime()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime.transactor, "rules", dataclasses.replace(runtime.rules, offline_after=0.05))
        yield


@pytest.fixture
def alice(serve, new_client):
    """A server, and a way to make connected clients of one user."""

    def alice(**options):
        running = serve(authenticate=TOKENS, **options)

        def device(handler=None, **options):
            client = new_client(running.url, headers=bearer("a"), **options)
            if handler is not None:
                client.on()(handler)
            client.connect().wait_connected(PATIENCE)
            return client

        return running.server, device

    return alice


def test_a_client_with_none_of_our_additions(running, server):
    got = []
    server.on()(lambda message: got.append(message.body) or len(got))
    for _ in range(2):
        response = post(running.url, user("x", "one"), user("x", "one"), user("y", "two"))
        assert response.json()["messages"] == [
            {"type": "ack", "id": "x", "body": 1},
            {"type": "ack", "id": "y", "body": 2},
        ]
    assert got == ["one", "two"] and response.headers["Cache-Control"] == "no-store"
    delivery = server.send("c", "down", "news")
    for wait in (0, 10):  # only an ack deletes
        [message] = post(running.url, headers={"Prefer": f"wait={wait}"}).json()["messages"]
        assert message == user(delivery.id, "down", event="news", date=message["date"])
    assert post(running.url, {"type": "ack", "id": delivery.id}).json()["messages"] == []
    assert delivery.result(PATIENCE) is None


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("", "truncated"),
        ("[]", "object"),
        ("{}", "client"),
        ('{"client": ""}', "client"),
        ('{"client": null}', "client"),
        ('{"client": "%s"}' % ("c" * 257), "client"),
        ('{"client": "c", "messages": 1}', "messages"),
        ('{"client": "c", "messages": [{"type": "user"}]}', "id"),
        ('{"client": "c", "messages": [{"type": "user", "id": "1"}, {"id": "2"}]}', "type"),
        ('{"client": "c", "messages": [{"type": "user", "id": "1", "event": 5}]}', "event"),
        ('{"client": "c", "messages": [{"type": "user", "id": "%s"}]}' % ("i" * 257), "id"),
        ('{"client": "c", "stream": "s", "messages": [{"type": "user", "id": "t.1"}]}', "id"),
        ('{"client": "c", "cursor": "x"}', "cursor"),
        ('{"client": "c", "window": -1}', "window"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_request_names_its_field_and_runs_nothing(running, server, body, names):
    response = requests.post(running.url, data=body, headers=JSON, timeout=PATIENCE)
    assert response.status_code == 400 and names in response.json()["error"]
    assert server.stats()["handled"] == 0


@pytest.mark.parametrize(
    "bad",
    [
        b'"\\ud83d"',
        b'"\xff"',
        b"1e999",
        b"[" * 101 + b"]" * 101,
        b'{"a":[' * 50_000 + b"]}" * 50_000,
        b"1" * 2**21,
    ],
    ids=["surrogate", "not utf-8", "out of range", "deep", "very deep", "large"],
)
def test_a_body_that_cannot_be_decoded_fails_alone(running, server, bad):
    server.on()(lambda message: message.body)
    good = "😀 \\ud83d [[["
    text = json.dumps({"client": "c", "messages": [user("1", good), user("2", "BAD"), user("3", [good])]})
    data = b"\xef\xbb\xbf" + text.encode().replace(b'"BAD"', bad)
    first, second, third = requests.post(running.url, data=data, headers=JSON, timeout=PATIENCE).json()[
        "messages"
    ]
    assert (first["body"], third["body"]) == (good, [good]) and "the body" in second["error"]


def test_http_refusals(serve):
    url = serve(authenticate=TOKENS, max_request_size=2000, max_message_size=100).url
    assert post(url).status_code == post(url, headers=bearer("wrong")).status_code == 401
    assert post(url, headers={"Authorization": "bearer  a"}).status_code == 200
    assert post(url, headers={**bearer("a"), "Content-Type": "text/plain"}).status_code == 415
    assert post(url, user("1", "x" * 2000), headers=bearer("a")).status_code == 413
    assert requests.put(url, headers=bearer("a"), timeout=PATIENCE).status_code == 405


def call(server, **environ):
    body = b'{"client": "c"}'
    environ = {
        "REQUEST_METHOD": "POST",
        "CONTENT_TYPE": "application/json",
        "CONTENT_LENGTH": "15",
        **environ,
    }
    environ["wsgi.input"] = io.BytesIO(body)
    setup_testing_defaults(environ)
    status = []
    answer = json.loads(b"".join(server(environ, lambda line, headers: status.append(int(line[:3])))))
    return status[0], answer


def test_what_wsgi_says_about_the_worker_and_the_body(server, store):
    assert call(server, **{"wsgi.multithread": False})[1]["pause"] > 0
    status, answer = call(server, **{"wsgi.multiprocess": True})
    assert (status == 500 and "sqlite" in answer["error"]) if store == "memory://" else status == 200
    assert [call(server, CONTENT_LENGTH=length)[0] for length in ("", "-1", "99")] == [411, 400, 400]


def test_a_new_poll_releases_the_older_and_close_releases_all(serve):
    before = our_threads()
    running = serve(max_held=1)
    with ThreadPoolExecutor() as pool:
        older = pool.submit(post, running.url, headers={"Prefer": "wait=60"})
        eventually(lambda: running.server.stats()["held"] and running.server.online())
        assert post(running.url, client="other", headers={"Prefer": "wait=60"}).json()["pause"] > 0
        newer = pool.submit(post, running.url, headers={"Prefer": "wait=60"})
        assert older.result(PATIENCE).json()["messages"] == []
        assert running.server.stats()["held"] == 1 and not newer.done()
        running.server.close()
        assert newer.result(PATIENCE).status_code == 200
    assert post(running.url).status_code == 503
    running.close()
    eventually(lambda: our_threads() <= before)


def test_every_live_client_gets_each_message_and_the_first_success_settles(alice):
    server, device = alice(timings=Timings(at_hand=2 * PATIENCE))  # the slow one may poll late
    got = Seen()
    device(lambda message: got.body(message) or 1 / 0)
    slow = device(timings=ClientTimings(unclaimed=PATIENCE))
    device(receive=False)
    accepted, refused = server.send_many("alice", ["a", "b"])
    assert got.wait(2) == ["a", "b"] and not accepted.done()
    slow.on()(lambda message: {"a": "yes"}[message.body])
    assert accepted.result(PATIENCE) == "yes"
    assert isinstance(refused.exception(PATIENCE), simpleio.RemoteError)


def test_a_refusal_stands_once_the_other_client_leaves(alice):
    server, device = alice()
    refuser, silent = device(lambda message: 1 / 0, timings=PATIENT_CLIENT), device(timings=PATIENT_CLIENT)
    delivery = server.send("alice", 1)
    eventually(lambda: refuser.stats()["received"])
    silent.close()
    assert isinstance(delivery.exception(PATIENCE), simpleio.RemoteError)


def test_a_new_client_gets_what_nobody_has_confirmed(alice):
    server, device = alice()
    first = device()
    confirmed, _ = server.send_many("alice", [1, 2])
    first.receive(PATIENCE), confirmed.result(PATIENCE)
    assert device().receive(PATIENCE).body == 2


def test_confirmed_messages_make_room_and_the_client_that_lost_them_is_told(alice):
    server, device = alice(max_mailbox=3)
    device(lambda message: None)
    away = device()
    away.disconnect()
    missed = watch(away, "missed")
    for n in range(5):
        server.send("alice", n).result(PATIENCE)
    assert [away.connect().receive(PATIENCE).body for _ in range(3)] == [2, 3, 4]
    assert missed.wait(1) == ["missed"]


def test_expired_messages_make_room_behind_one_that_lives(serve, new_client):
    running = serve(max_mailbox=3)
    running.server.send("c", "keep")
    running.server.send_many("c", [1, 2], ttl=0.01)[1].exception(PATIENCE)
    running.server.send_many("c", [3, 4])
    client = new_client(running.url, client_id="c").connect()
    assert [client.receive(PATIENCE).body for _ in range(3)] == ["keep", 3, 4]


def test_max_clients_counts_only_those_with_a_request_open(serve):
    running = serve(authenticate=TOKENS, max_clients=2)
    url, held = running.url, {**bearer("a"), "Prefer": "wait=60"}
    assert all(post(url, client=name, headers=bearer("a")).ok for name in "xyz")
    with ThreadPoolExecutor() as pool:
        polls = [pool.submit(post, url, client=name, headers=held) for name in "xy"]
        names = (f"newcomer {n}" for n in itertools.count())
        eventually(lambda: post(url, client=next(names), headers=bearer("a")).status_code == 429)
        assert post(url, client="newcomer", headers=bearer("b")).ok
        running.server.send("alice")
        assert all(poll.result(PATIENCE).ok for poll in polls)
    assert post(url, client="newcomer", headers=bearer("a")).ok


def test_channels(serve, new_client):
    running = serve(max_mailbox=2)
    server = running.server
    for name in ("a", "b", "full", "gone", "a"):
        server.join(name, "room")
    server.join("a", 7)
    server.leave("gone", "room")
    server.leave("stranger", "room")
    server.send_many("full", [1, 2])
    a = new_client(running.url, client_id="a").connect()
    assert server.publish("room", "hello", "news") == ["full"]
    assert server.publish("7", "second") == server.publish("empty", "nobody") == []
    assert [(m.event, m.body) for m in (a.receive(PATIENCE), a.receive(PATIENCE))] == [
        ("news", "hello"),
        (None, "second"),
    ]
    assert new_client(running.url, client_id="b").connect().receive(PATIENCE).body == "hello"
    assert post(running.url, client="gone").json()["messages"] == []


def test_presence_follows_the_last_client_whether_or_not_it_says_goodbye(serve, new_client):
    def come_and_say_goodbye():
        with new_client(running.url, headers=bearer("a"), timings=PATIENT_CLIENT) as client:
            client.wait_connected(PATIENCE)

    running = serve(authenticate=TOKENS, timings=Timings(sweep=0.05))
    server, silent = running.server, {"headers": bearer("a"), "stream": "s"}
    came, went = watch(server, "connected"), watch(server, "disconnected")
    silent["session"] = post(running.url, **silent).json()["session"]
    come_and_say_goodbye()
    assert server.online() == came.wait(1) == ["alice"] and not went
    with soon_offline(server):
        assert post(running.url, **silent).ok
    assert went.wait(1) == ["alice"] and server.online() == []
    come_and_say_goodbye()
    assert server.online() == [] and came.wait(2) == went.wait(2) == ["alice"] * 2


NAMES = ["a b", "a", "{1}", "user:a", "a\x00b", "a'; --", "%", "ä", "a\u0308", "A", "1", "1.0"]


def test_names_are_only_text(running, server):
    for name in NAMES:
        server.join(name, name)
    for name in NAMES:
        server.publish(name, name)
    for name in NAMES:
        assert [message["body"] for message in post(running.url, client=name).json()["messages"]] == [name]
    assert server.online() == sorted(NAMES)


def test_no_id_or_cursor_reaches_another_user(serve, new_client):
    running = serve(authenticate=TOKENS, max_mailbox=2)
    server, url = running.server, running.url
    server.on()(lambda message: message.user)
    hers = {"client": "same", "stream": "s"}
    hers["session"] = post(url, headers=bearer("a"), **hers).json()["session"]
    secret = server.send("alice", "secret")
    cursor = secret.id.rpartition(".")[0] + ".0"
    post(url, user("s.1"), headers=bearer("a"), **hers)
    ack = {"type": "ack", "id": secret.id}
    assert post(url, ack, user("s.1"), headers=bearer("b"), cursor=cursor, **hers).json()["messages"] == []
    his = {**hers, "session": post(url, headers=bearer("b"), client="same", stream="s").json()["session"]}
    answer = post(url, ack, user("s.1"), headers=bearer("b"), cursor=cursor, floor=1, **his).json()
    assert answer["messages"] == [{"type": "ack", "id": "s.1", "body": "bob"}]
    server.send_many("bob", [1, 2])
    server.send("alice", "room for more")
    answer = post(url, headers=bearer("a"), **hers).json()
    assert [message["body"] for message in answer["messages"]] == ["secret", "room for more"]
    assert not secret.done()


def test_a_flood_of_made_up_ids_is_refused_and_known_users_carry_on(serve):
    running = serve(max_anonymous=5)
    answers = [post(running.url, client=f"made up {n}") for n in range(20)]
    assert [answer.status_code for answer in answers] == [200] * 5 + [429] * 15
    assert "max_anonymous" in answers[-1].json()["error"] and len(running.server.online()) <= 5
    running.server.send("expected", "hello")
    assert post(running.url, client="expected").json()["messages"]
    with soon_offline(running.server):
        assert all(post(running.url, client=f"made up {n}").ok for n in range(5))
    eventually(lambda: post(running.url, client="latecomer").ok)
