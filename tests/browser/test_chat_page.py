"""The Flask example's chat, in a real browser."""

import sys
from pathlib import Path

import pytest
import requests
from support import PATIENCE, Seen, eventually, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
MARKUP = "<img src=x onerror=document.title=1> & ü"


@pytest.mark.slow
def test_two_visitors_chat_through_an_outage(programs, new_link, new_tab):
    port, app = free_port(), EXAMPLES / "flask_chat/app.py"
    site = programs.serving(
        programs.start(sys.executable, "-m", "flask", "--app", app, "run", "-p", port), port
    )
    link = new_link(site.url)

    def join(url, name):
        tab = new_tab(url)
        tab.type("[name=name]", name + "\n")
        eventually(lambda: tab.texts("#status") == ["Connected"])
        return tab

    first = join(site.url.replace("127.0.0.1", "localhost"), "first")  # another host has other cookies
    second = join(link.url, "<i>second</i>")
    eventually(lambda: first.texts("#online li") == second.texts("#online li") == ["<i>second</i>", "first"])
    first.type("#words", "Hello\n")
    eventually(lambda: second.texts("#log p") == ["Hello"])

    link.refuse()
    second.type("#words", f"{MARKUP}\nStill there?\n")
    eventually(lambda: second.texts("#status") == ["Reconnecting…"])
    assert second.texts(".mine small") == ["Pending"] * 2
    link.restore()
    eventually(lambda: first.texts("main p") == second.texts("#log p") == ["Hello", MARKUP, "Still there?"])
    eventually(lambda: second.texts(".mine small") == ["Delivered"] * 2)
    assert first.texts("#log b") == ["<i>second</i>"] * 2
    assert first.texts("img, i") == second.texts("img, i") == []

    second.type("#leave", "\n")
    eventually(lambda: second.texts("button") == ["Join"])
    eventually(lambda: first.texts("#online li") == ["first"])


def test_flask_chat(programs, new_client):
    url = programs.gunicorn("app:app", "--threads=8", "--pythonpath", EXAMPLES / "flask_chat").url
    clients = []
    for name in ("first", "second"):
        with requests.Session() as browser:
            assert "chat.js" in browser.post(url, {"name": name}).text
        clients.append(new_client(url + "messages", cookies=browser.cookies).connect())
    said = Seen()
    for client in clients:
        client.on("said")(said.body)
    clients[0].send({"key": "1", "text": "hi"}, "say").result(PATIENCE)
    assert said.wait(2) == [{"key": "1", "name": "first", "text": "hi"}] * 2
    eventually(lambda: clients[0].send(event="who").result(PATIENCE) == ["first", "second"])
