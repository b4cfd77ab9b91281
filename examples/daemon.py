"""Reports the load to a server, through outages and restarts, and takes commands. Run these in this folder::

    pip install "..[cli]"
    simpleio serve &
    python daemon.py http://127.0.0.1:8000/ &

Then try ``printf 'event: oneShotCommand\\ndata: status\\n\\n' | nc -U control.sock``.

The server can send it the events "status" and "restart". SIGTERM stops it, as "stop" on the socket does.
"""

import contextlib
import os
import signal
import sys
import threading

import simpleio
from simpleio.wrangler import ClientWrangler

stopping, restarting = threading.Event(), threading.Event()
signal.signal(signal.SIGTERM, signal.default_int_handler)  # ends the loop below as Ctrl-C does

client = simpleio.Client(sys.argv[1], outbox="outbox.db")
wrangler = ClientWrangler()


@client.on("status")
def status(message=None):
    return f"{client.outbox.status().waiting} waiting"


@client.on("restart")
def restart(message):
    # First, or the next run could be given this command again, and restart for ever.
    # If the server cannot be told, this raises and there is no restart.
    message.ack("restarting")
    restarting.set()
    stopping.set()


@wrangler.signals.one_shot_command.connect
def obey(wrangler, lines, send_success, send_error):
    if lines == "status":
        send_success(status())
    elif lines == "stop":
        send_success("stopping")
        stopping.set()
    else:
        send_error("say status or stop")


with contextlib.suppress(KeyboardInterrupt):
    with client, wrangler:
        wrangler.listen("control.sock")
        while not stopping.is_set():
            with contextlib.suppress(simpleio.QueueFull):  # a day offline: skip this reading
                client.send(os.getloadavg()[0], "load")
            stopping.wait(1)
    if restarting.is_set():  # by now the outbox and the socket are free
        os.execv(sys.executable, [sys.executable, *sys.argv])
