"""20,000 idle clients on one worker, which renew their streams or answer pings as real ones do."""

from ..contenders import crowds
from ..report import Report, Row
from ..trials import Plan

COUNT = 20_000
PERIOD = 25  # seconds: the default both of our ``hold`` and of python-socketio's ``ping_interval``
KINDS = {"simpleio": crowds.Ours, "python-socketio, WebSocket": crowds.SocketIO}


def run(plan: Plan, report: Report) -> None:
    wanted, period = (COUNT // 50, 1) if plan.quick else (COUNT, PERIOD)
    if (count := crowds.room_for(wanted)) < wanted:
        report.note(f"The limit on open files leaves room for only {count:,} clients.")
    report.note("Each is measured once, for one period, in which every client is due once.")
    shares, memory = {}, {}
    for name, kind in KINDS.items():
        with crowds.gather(kind, count, period=period) as crowd:
            shares[name], memory[name] = [crowd.idle(period)], [crowd.memory]
    report.add(Row(f"{count:,} idle clients, processor", "% of a core", False, shares))
    report.add(Row(f"{count:,} idle clients, memory for each", "kB", False, memory))
