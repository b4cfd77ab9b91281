"""One client and one server: simpleio, python-socketio and paho-mqtt, with small dicts and callbacks."""

from contextlib import ExitStack
from functools import partial

from .. import scenarios
from ..bodies import SMALL
from ..contenders import floor, ours
from ..contenders.interface import Pair
from ..report import Report, Row
from ..trials import Plan, Unavailable

BURST = 20_000
WIDE = 5000  # the burst of the other suites
SINGLES = 300  # messages in a run that times them one by one
POLLING, WEBSOCKET = "python-socketio, polling", "python-socketio, WebSocket"
BETTER = {"up": POLLING, "down": WEBSOCKET}  # python-socketio's transport for a burst of small messages


def run(plan: Plan, report: Report) -> None:
    with ExitStack() as stack:
        pairs = start_all(stack, report)
        report.add(Row("Up, send", "per second", True, plan.interleave(pairs, scenarios.rate_up, BURST)))

        own, peers = pairs["simpleio"], {name: pair for name, pair in pairs.items() if name != "simpleio"}
        calls = {"send": own, "send_many": stack.enter_context(ours.start(many=True))}
        rates = plan.interleave(calls | peers, scenarios.rate_down, BURST)
        report.add_each(calls, "Down, {}", "per second", True, rates)

        hosts = {"uvicorn": stack.enter_context(ours.start(asgi=True)), "gthread": own}
        requests = {name: pair.request for name, pair in (hosts | peers).items()}
        requests["floor: bare requests"] = stack.enter_context(floor.start())
        times = plan.interleave(requests, scenarios.round_trip, SINGLES)
        report.add_each(hosts, "Request and reply, on {}", "ms", False, times)

        latencies = plan.interleave(pairs, scenarios.latency_down, SINGLES // 2)
        medians = {name: [each.median for each in runs] for name, runs in latencies.items()}
        report.add(Row("One message down", "ms", False, medians))

        for way, scenario in scenarios.RATES.items():
            rates = plan.interleave(pairs, partial(scenario, body="x" * 1_000_000), 40)
            report.add(Row(f"1 MB bodies, {way}", "per second", True, rates))
        for way in scenarios.RATES:
            trial = partial(_in_threads, own, way == "up")
            rates = plan.interleave({"simpleio": 16, "one thread": 1}, trial, BURST)
            report.add(Row(f"16 sending threads, {way}", "per second", True, rates))


def _in_threads(pair: Pair, up: bool, threads: int, count: int) -> float:
    sender, receiver = (pair.client, pair.server) if up else (pair.server, pair.client)
    seconds = sender.burst_in_threads(SMALL, count, threads)
    receiver.check_in_any_order(SMALL, count)
    return count / seconds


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
        POLLING: stack.enter_context(socket_io.start("polling")),
        WEBSOCKET: stack.enter_context(socket_io.start("websocket")),
    }


def better(peers: dict[str, Pair], way: str) -> dict[str, Pair]:
    return {BETTER[way]: peers[BETTER[way]]}


def _start_mqtt(stack: ExitStack, report: Report) -> dict[str, Pair]:
    from ..contenders import mqtt

    report.versions["mosquitto"] = mqtt.broker_version()
    report.note("paho-mqtt's rates stop at the broker's confirmation; the others wait for the receiver's.")
    return {"paho-mqtt, QoS 1": stack.enter_context(mqtt.start())}
