"""The React and htmx examples, installed by the commands at the top of their files, in a real browser."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from programs import need
from support import PATIENCE, eventually, free_port

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MARKUP = '<img src=x onerror=document.title=1><b hx-get="/" hx-trigger="load"> & ü'
NPM = {"npm_config_audit": "false", "npm_config_fund": "false", "npm_config_prefer_offline": "true"}


class Example:
    """A copy of one, installed. Its Flask always has the same port, and ``server`` shares its store."""

    def __init__(self, name, programs, new_server):
        need("npm")
        self._programs, self.port = programs, free_port()
        self._env = {**NPM, "FLASK_RUN_PORT": str(self.port)}
        ignore = shutil.ignore_patterns("*.db*", "*.tgz", "node_modules", "dist", "package-lock.json")
        shutil.copytree(ROOT / "examples" / name, programs.folder, dirs_exist_ok=True, ignore=ignore)
        source = (programs.folder / "app.py").read_text()
        self.run(re.search("npm install.*", source)[0].replace("../..", os.fspath(ROOT)))
        self.server = new_server(f"sqlite:///{programs.folder}/{re.search(r'[a-z]+[.]db', source)[0]}")

    def run(self, command):
        assert self.start("sh", "-c", command).wait(10 * PATIENCE) == 0

    def start(self, *command):
        return self._programs.start(*command, env=self._env)

    def flask(self):
        return self._programs.serving(self.start(sys.executable, "-m", "flask", "run"), self.port)

    def edit(self, name, old, new):
        """In one step, so that a watcher does not find the file empty."""
        source, draft = self._programs.folder / name, self._programs.folder / "draft"
        assert old in source.read_text()
        draft.write_text(source.read_text().replace(old, new))
        draft.replace(source)


def shows(tab, *lines):
    """Waits for the newest line only, so that a repeat of an older one fails at once."""
    eventually(lambda: tab.texts("li")[:1] == list(lines[:1]), 3 * PATIENCE)
    return tab.texts("li") == list(lines)


def test_react_under_strict_mode_and_hot_reload_and_built(programs, new_server, new_tab):
    example = Example("react_rooms", programs, new_server)
    general, random = (example.server.topic(f"room:{name}") for name in ("general", "random"))
    general.publish("a")
    random.publish("elsewhere")
    flask, port = example.flask(), free_port()
    vite = example.start("npm", "run", "dev", "--", "--host=127.0.0.1", f"--port={port}", "--strictPort")
    tab = new_tab(programs.serving(vite, port).url)
    assert shows(tab, "a")
    tab.type("input", MARKUP + "\n")
    assert shows(tab, MARKUP, "a")

    def draft():
        return tab.js("document.querySelector('input')?.value")

    def reloads_for(*edit):
        tab.type("input", "draft")
        example.edit(*edit)
        eventually(lambda: draft() == "")

    tab.type("input", "draft")
    example.edit("src/App.tsx", "<h1>Rooms", "<h1>Edited")
    eventually(lambda: tab.texts("h1") == ["Edited"])
    general.publish("b")
    assert shows(tab, "b", MARKUP, "a") and draft() == "draft"

    tab.type("select", "R")
    assert shows(tab, "elsewhere")
    general.publish("c")
    random.drop()
    random.publish("afresh")
    assert shows(tab, "afresh")

    reloads_for("src/client.ts", "export const", "/* edited */ export const")
    assert shows(tab, "c", "b", MARKUP, "a")

    # A hot update keeps the state and runs the effects again, though React 19 skips that under StrictMode.
    reloads_for("src/main.tsx", "<StrictMode><App /></StrictMode>", "<App />")
    assert shows(tab, "c", "b", MARKUP, "a")
    tab.type("input", "draft")
    example.edit("src/useSubscription.ts", "const subscription", "document.title = 'Ran'; const subscription")
    eventually(lambda: tab.js("document.title") == "Ran")
    general.publish("d")
    assert shows(tab, "d", "c", "b", MARKUP, "a") and draft() == "draft"

    example.run("npm run build")
    built = new_tab(flask.url)
    assert shows(built, "d", "c", "b", MARKUP, "a")
    built.type("input", "x" * 501 + "\n")
    eventually(lambda: "at most 500" in built.texts("[role=alert]")[0])
    general.publish("e")
    assert shows(built, "e", "d", "c", "b", MARKUP, "a")


def test_htmx_keeps_text_as_text_and_repeats_nothing_after_a_502(programs, new_server, new_tab):
    example = Example("htmx_board", programs, new_server)
    board, flask = example.server.topic("board"), example.flask()
    reader = new_tab(programs.nginx(flask.url))
    writer = new_tab(flask.url)

    def write(keys):
        writer.type("input", keys)
        eventually(lambda: writer.js("document.querySelector('.htmx-added, input:valid')") is None)

    write("a\n")
    write(MARKUP + "\n")
    write(MARKUP + "\t\t\n")  # the second button
    for tab in (reader, writer, new_tab(flask.url)):
        assert shows(tab, MARKUP, "a")
        eventually(lambda tab=tab: tab.texts("aside p") == [f"Pinned: {MARKUP}"])
        assert tab.texts("img, script:not([src])") == []

    reader.type("input", "draft")
    reader.js("addEventListener('htmx:sseError', e => (window.ended ||= e.detail.source.readyState == 2))")
    programs.kill(flask)
    eventually(lambda: reader.js("window.ended"))
    board.publish({"text": "b"}, event="note")
    example.flask()
    assert shows(reader, "b", MARKUP, "a") and reader.texts("aside p") == [f"Pinned: {MARKUP}"]

    board.drop()
    assert shows(reader)
    eventually(lambda: reader.texts("aside p") == [])
    assert reader.js("document.querySelector('input').value") == "draft"
