"""One client and one server: simpleio, python-socketio and paho-mqtt, with 100-byte strings."""

from contextlib import ExitStack

from .. import scenarios
from ..contenders import floor, ours
from ..contenders.interface import Pair
from ..report import Report, Row
from ..trials import Plan, Unavailable

BURST = 20_000
SINGLES = 300  # messages in a run that times them one by one


def run(plan: Plan, report: Report) -> None:
    with ExitStack() as stack:
        pairs = start_all(stack, report)
        for way, scenario in scenarios.RATES.items():
            rates = plan.interleave(pairs, scenario, BURST)
            report.add(Row(f"Confirmed messages, {way}", "per second", True, rates))

        requests = {name: pair.request for name, pair in pairs.items()}
        requests["floor: bare requests"] = stack.enter_context(floor.start())
        times = plan.interleave(requests, scenarios.round_trip, SINGLES)
        report.add(Row("Request and reply, median", "ms", False, times))

        latencies = plan.interleave(pairs, scenarios.latency_down, SINGLES)
        for statistic in scenarios.Latency._fields:
            samples = {name: [getattr(each, statistic) for each in runs] for name, runs in latencies.items()}
            report.add(Row(f"Server to client, one message, {statistic}", "ms", False, samples))


def start_all(stack: ExitStack, report: Report) -> dict[str, Pair]:
    """Start ours, then each peer that is installed. They run until ``stack`` closes."""
    pairs = {"simpleio": stack.enter_context(ours.start())}
    for name, start in (("python-socketio", start_socketio), ("paho-mqtt", _start_mqtt)):
        try:
            pairs |= start(stack, report)
        except (ModuleNotFoundError, Unavailable) as why:
            report.note(f"Skipped {name}: {why}.")
    return pairs


def start_socketio(stack: ExitStack, report: Report) -> dict[str, Pair]:
    from ..contenders import socket_io

    report.note("python-socketio's client does not keep order, so order is checked on its server alone.")
    return {
        "python-socketio, polling": stack.enter_context(socket_io.start("polling")),
        "python-socketio, WebSocket": stack.enter_context(socket_io.start("websocket")),
    }


def _start_mqtt(stack: ExitStack, report: Report) -> dict[str, Pair]:
    from ..contenders import mqtt

    report.versions["mosquitto"] = mqtt.broker_version()
    report.note("paho-mqtt's rates stop at the broker's confirmation; the others wait for the receiver's.")
    return {"paho-mqtt, QoS 1": stack.enter_context(mqtt.start())}
