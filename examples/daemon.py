"""Reports the load to a server, through outages and restarts, and takes orders on a local socket.

python daemon.py URL
printf 'event: oneShotCommand\\ndata: status\\n\\n' | nc -U control.sock
"""

import contextlib
import os
import sys
import threading

import simpleio
from simpleio.wrangler import ClientWrangler

client = simpleio.Client(sys.argv[1], outbox="outbox.db", receive=False)
wrangler = ClientWrangler()
stopping = threading.Event()


@wrangler.signals.one_shot_command.connect
def obey(wrangler, lines, send_success, send_error):
    if lines == "status":
        send_success(f"{client.stats()['pending']} waiting")
    elif lines == "stop":
        send_success("stopping")
        stopping.set()
    else:
        send_error("say status or stop")


with client, wrangler:
    wrangler.listen("control.sock")
    while not stopping.is_set():
        with contextlib.suppress(simpleio.QueueFull):  # a day offline: skip this reading
            client.send(os.getloadavg()[0], "load")
        stopping.wait(1)
