"""Drives a headless Firefox through its own Marionette protocol, since Debian has no geckodriver.

It has the few methods of Selenium's driver that the tests use.
"""

import contextlib
import json
import socket
import subprocess
import tempfile
from pathlib import Path

from support import PATIENCE, eventually

PREFERENCES = {
    "marionette.port": 0,
    "network.proxy.type": 0,
    "network.dns.disabled": True,  # so it reaches only loopback
    "network.dns.localDomains": "insecure.test",
    "dom.security.https_first": False,
    "dom.disable_open_during_load": False,
    "fission.autostart": False,  # with one process for all pages, a tab opens sooner
    "dom.ipc.processCount": 1,
}


class Firefox(contextlib.ExitStack):
    def __init__(self, program, preferences=None):
        super().__init__()
        self._program, self._preferences = program, PREFERENCES | (preferences or {})
        self.switch_to = self

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            profile = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            lines = (f"user_pref({json.dumps(pair)[1:-1]});" for pair in self._preferences.items())
            (profile / "user.js").write_text("\n".join(lines))
            command = [self._program, "--headless", "--marionette", "--no-remote", "--profile", profile]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.callback(stack.enter_context(subprocess.Popen(command, **quiet)).kill)
            note = profile / "MarionetteActivePort"
            port = int(eventually(lambda: note.exists() and note.read_text(), 3 * PATIENCE))
            link = stack.enter_context(socket.create_connection(("127.0.0.1", port), 3 * PATIENCE))
            self._link = stack.enter_context(link.makefile("rwb"))
            self._read()
            self._ask("NewSession")
            self._ask("SetTimeouts", script=int(PATIENCE * 1000), pageLoad=int(PATIENCE * 1000))
            self.push(stack.pop_all())
        return self

    def _read(self):
        length = b""
        while (byte := self._link.read(1)) not in (b":", b""):
            length += byte
        return json.loads(self._link.read(int(length)))

    def _ask(self, command, **arguments):
        text = json.dumps([0, 1, f"WebDriver:{command}", arguments]).encode()
        self._link.write(b"%d:%s" % (len(text), text))
        self._link.flush()
        _, _, error, result = self._read()
        if error:
            raise RuntimeError(f"{error['error']}: {error['message']}")
        return result.get("value", result) if isinstance(result, dict) else result

    @property
    def window_handles(self):
        return self._ask("GetWindowHandles")

    @property
    def current_window_handle(self):
        return self._ask("GetWindowHandle")

    def window(self, handle):
        self._ask("SwitchToWindow", handle=handle)

    def new_window(self, type):
        self.window(self._ask("NewWindow", type=type)["handle"])

    def get(self, url):
        self._ask("Navigate", url=url)

    def back(self):
        self._ask("Back")

    def refresh(self):
        self._ask("Refresh")

    def close(self):
        self._ask("CloseWindow")

    def execute_script(self, script, *arguments):
        return self._ask("ExecuteScript", script=script, args=arguments)
