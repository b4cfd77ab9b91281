"""paho-mqtt at QoS 1: two clients and a mosquitto broker. The second client plays the server."""

import json
import os
import queue
import re
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion

from ..processes import HOST, free_port, gunicorn, program, wait_listening
from ..trials import PATIENCE, CheckFailed, Unavailable
from .interface import Countdown, End, Pair
from .remote import App, RemoteEnd, controlled

CONFIGURATION = """\
listener {port} {host}
allow_anonymous true
persistence false
set_tcp_nodelay true
max_inflight_messages 0
max_queued_messages 0
log_type error
"""


class MqttEnd(End):
    """Subscribes to the topics under ``name``, and publishes to those under ``other``."""

    def __init__(self, port: int, name: str, other: str) -> None:
        super().__init__()
        self._other = other
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        client = self.client = paho.Client(CallbackAPIVersion.VERSION2)
        client.max_inflight_messages_set(0)  # no limit; its queue has none by default
        client.on_message = self._on_message
        client.on_socket_open = _no_delay
        subscribed = Countdown(1)
        client.on_subscribe = subscribed.tick
        client.connect(HOST, port)
        client.subscribe(f"{name}/#", qos=1)
        client.loop_start()
        subscribed.wait()

    def _on_message(self, _: paho.Client, __: object, message: paho.MQTTMessage) -> None:
        topic = message.topic
        if topic.endswith("data"):
            self.arrived(_decode(message.payload))
        elif topic.endswith("echo"):
            self.client.publish(f"{self._other}/reply", message.payload, qos=1)
        else:
            self._replies.put(_decode(message.payload))

    def send_all(self, bodies: Sequence[Any]) -> None:
        """Its message ids have 16 bits, so at most 65,535 can be unconfirmed."""
        topic, confirmations = f"{self._other}/data", Countdown(len(bodies))
        self.client.on_publish = confirmations.tick
        for body in bodies:
            if failure := self.client.publish(topic, _encode(body), qos=1).rc:
                raise CheckFailed(paho.error_string(failure))
        confirmations.wait()
        self.client.on_publish = None

    def request(self, body: Any) -> Any:
        self.client.publish(f"{self._other}/echo", _encode(body), qos=1)
        return self._replies.get(timeout=PATIENCE)

    def close(self) -> None:
        self.client.disconnect()
        self.client.loop_stop()


def _no_delay(_: paho.Client, __: object, sock: Any) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _encode(body: Any) -> str:
    """MQTT carries bytes, so a string is spared the cost of JSON."""
    return body if isinstance(body, str) else json.dumps(body)


def _decode(payload: bytes | bytearray) -> Any:
    """A numbered body is a string that starts with a digit, a list or a dict."""
    return json.loads(payload) if payload.startswith((b"[", b"{")) else payload.decode()


def _mosquitto() -> str:
    if path := shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin:/usr/local/sbin"):
        return path
    raise Unavailable("mosquitto is not installed")


def broker_version() -> str:
    usage = subprocess.run([_mosquitto(), "-h"], capture_output=True, text=True, check=False).stdout
    return match[1] if (match := re.search(r"version (\S+)", usage)) else "unknown"


@contextmanager
def broker() -> Iterator[int]:
    """Run mosquitto, and give its port."""
    with tempfile.TemporaryDirectory() as folder:
        port, configuration = free_port(), Path(folder, "mosquitto.conf")
        configuration.write_text(CONFIGURATION.format(port=port, host=HOST))
        with program([_mosquitto(), "-c", str(configuration)]) as process:
            wait_listening(process, port)
            yield port


def application() -> App:
    """gunicorn only houses the second client: no message passes through it."""
    return controlled(MqttEnd(int(os.environ["BENCHMARK_BROKER_PORT"]), "server", "client"))


@contextmanager
def start() -> Iterator[Pair]:
    with (
        broker() as port,
        gunicorn(f"{__name__}:application()", {"BENCHMARK_BROKER_PORT": str(port)}) as served,
        closing(MqttEnd(port, "client", "server")) as near,
    ):
        far = RemoteEnd(served.url)
        far.check("", 0)  # it answers once it has subscribed
        yield Pair(near, far, near.request)
