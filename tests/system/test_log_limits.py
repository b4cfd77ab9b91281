"""A logging handler that sends each record must not feed itself."""

import logging
import logging.handlers
import queue

import pytest
import requests
from support import PATIENCE, Seen, free_port

import simpleio
from simpleio._system.log_limits import BURST

MOST = 10 * BURST  # messages that one record may lead to


@pytest.fixture(params=["direct", "through a queue"])
def ship(request, stack, caplog):
    """Has every record of the process given to a function. Returns a wait for the traffic to end."""

    def ship(send, level):
        deliveries = Seen()

        class Shipper(logging.Handler):
            def emit(self, record):
                if len(deliveries) <= MOST:
                    delivery = send(record.getMessage())
                    deliveries.add(None)  # nobody keeps the delivery, or reads its failure
                    del delivery

        handler = Shipper()
        if request.param != "direct":
            listener = logging.handlers.QueueListener(queue.Queue(), handler)
            listener.start()
            stack.callback(listener.stop)
            handler = logging.handlers.QueueHandler(listener.queue)
        caplog.set_level(level)
        logging.root.removeHandler(caplog.handler)  # its records would keep failures alive
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        return deliveries

    return ship


def settled(shipped):
    """How many records were shipped, once no more come."""
    count = len(shipped.wait(1))
    while True:
        try:
            count = len(shipped.wait(count + 1, timeout=0.25))
        except AssertionError:
            return count


@pytest.mark.parametrize(
    ("level", "event"), [("DEBUG", "log"), ("WARNING", "broken"), ("WARNING", "unknown")]
)
def test_a_client_ships_its_log(running, server, new_client, ship, level, event):
    got = Seen()
    server.on("log")(got.body)
    server.on("broken")(lambda message: 1 / 0)
    client = new_client(running.url).connect()
    shipped = ship(lambda text: client.send(text, event), level)
    logging.getLogger("app").error("one line")
    assert settled(shipped) <= MOST
    client.send("still works", "log").result(PATIENCE)
    assert "still works" in got


def test_a_server_ships_its_log_to_a_client_that_fails(running, server, new_client, ship):
    client = new_client(running.url).connect()
    client.on()(lambda message: 1 / 0)
    shipped = ship(lambda text: server.send(client.id, text), "WARNING")
    logging.getLogger("app").error("one line")
    shipped.wait(2)
    assert 1 < settled(shipped) <= MOST


@pytest.mark.parametrize("ship", ["direct"], indirect=True)
@pytest.mark.parametrize("durable", [False, True])
def test_an_auth_hook_that_logs(running, server, new_client, ship, tmp_path, durable):
    def auth(request):
        logging.getLogger("app").warning("signing a request")
        return request

    server.on()(lambda message: None)
    client = new_client(running.url, auth=auth, outbox=tmp_path / "outbox.db" if durable else None)
    shipped = ship(client.send, "WARNING")
    client.connect()
    assert settled(shipped) <= MOST
    assert client.send("still works").result(PATIENCE) is None


def test_the_programs_own_records_and_requests_are_all_logged(running, server, new_client, caplog):
    server.on()(lambda message: None)
    new_client(running.url).connect().send().result(PATIENCE)
    caplog.set_level(logging.DEBUG, "urllib3")
    with requests.Session() as session:
        for _ in range(2 * BURST):
            session.get(f"{running.url}own", timeout=PATIENCE)
    assert len([text for text in caplog.messages if "GET /own" in text]) == 2 * BURST


def test_a_flood_of_one_failure_hides_no_other(running, server, new_client, caplog):
    server.on()(lambda message: {}[0] if message.body else 1 / 0)
    client = new_client(running.url).connect()
    for delivery in client.send_many([False] * 2 * BURST + [True]):
        delivery.exception(PATIENCE)
    kinds = [record.exc_info[0] for record in caplog.records if record.exc_info]
    assert kinds == [ZeroDivisionError] * BURST + [KeyError]
    assert "logged once a minute" in caplog.text


def test_a_network_thread_that_logs_does_not_wait_for_room(new_client, stack):
    refusals, url = Seen(), f"http://127.0.0.1:{free_port()}/"
    client = new_client(url, max_pending=1, queue_timeout=10 * PATIENCE)

    class Shipper(logging.Handler):
        def filter(self, record):
            """What an earlier test left unread is logged on any thread that frees it, and that would wait."""
            return url in record.getMessage()

        def emit(self, record):
            with pytest.raises(simpleio.QueueFull) as caught:
                client.send(record.getMessage())
            refusals.add(caught.value)

    client.send("fills the queue")
    logging.getLogger("simpleio").addHandler(shipper := Shipper())
    stack.callback(logging.getLogger("simpleio").removeHandler, shipper)
    client.connect()
    assert "no room" in str(refusals.wait(1)[0])
