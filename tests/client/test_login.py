"""What a client does when its credentials come to name another user."""

import pytest
from support import PATIENCE, QUICK, Seen

import simpleio
from simpleio.client.mailbox.attempts import Lane
from simpleio.client.mailbox.protocol import ClientProtocol, Settings
from simpleio.protocol.messages import Response, ResponseAdditions


def test_an_ack_that_went_to_another_user_is_no_success_once_the_first_is_back(serve, new_client):
    running, user, raised = serve(authenticate=lambda request: request.headers["User"]), ["alice"], Seen()
    running.server.on()(lambda message: None)
    client = new_client(running.url, auth=lambda request: request.headers.update(User=user[0]) or request)

    @client.on()
    def handle(message):
        for user[0] in ("bob", "alice"):
            client.send().exception(PATIENCE)
            with pytest.raises(simpleio.Closed, match="another user"):
                message.ack()
            raised.add(user[0])

    running.server.send("alice")
    client.connect()
    assert raised.wait(2) == ["bob", "alice"]


def test_a_late_greeting_does_not_change_the_user_of_the_session():
    times = {"poll_timeout": 35, "ack_timeout": 10, "backoff": QUICK, "disconnected_after": 1}
    core = ClientProtocol(Settings(has_acks=True, overlap=True, receive=True, **times), "client", "stream")

    def answer(attempt, session, login=None):
        extra = ResponseAdditions(overlap=True, session=session, login=login)
        core.succeeded(attempt, Response([], [], extra), 0)

    core.start()
    answer(core.begin(Lane.POLL, 0), "first", "alice")
    answer(core.begin(Lane.POLL, 0), None)  # the server has forgotten the session
    late, prompt = core.begin(Lane.POLL, 0), core.begin(Lane.ACK, 0)
    answer(prompt, "second", "bob")
    answer(late, "third", "alice")
    assert (core.remote.peer.session, core.remote.login.changes) == ("second", 1)
