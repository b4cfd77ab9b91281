"""The Flask example's chat, in a real browser. Another host name stands for another device."""

import stat
import sys
from contextlib import closing
from pathlib import Path

import pytest
import requests
from support import PATIENCE, Seen, eventually, free_port

import simpleio

APP = Path(__file__).parents[2] / "examples/flask_chat/app.py"
MARKUP = "<img src=x onerror=document.title=1> & ü"
LINES = "[...document.querySelectorAll('#log li')]"
GAP_BELOW_LAST_LINE = f"""document.querySelector("main").getBoundingClientRect().bottom
    - {LINES}.at(-1).getBoundingClientRect().bottom"""


def start(programs, port):
    return programs.serving(
        programs.start(sys.executable, "-m", "flask", "--app", APP, "run", "-p", port), port
    )


@pytest.fixture
def site(programs):
    return start(programs, free_port())


@pytest.fixture
def join(new_tab):
    def join(url, name):
        tab = new_tab(url)
        tab.type("[name=name]", name + "\n")
        return ready(tab, name)

    return join


@pytest.fixture
def visitor(new_client):
    def visitor(url, name):
        with requests.Session() as browser:
            assert "chat.js" in browser.post(url, {"name": name}).text
        return new_client(url + "messages", cookies=browser.cookies).connect()

    return visitor


def elsewhere(url):
    return url.replace("127.0.0.1", "localhost")


def ready(tab, name):
    eventually(lambda: tab.texts("#me, #status") == ["Connected", name])
    return tab


def shows(tab, *lines):
    """Each line is its text, with a star before the visitor's own."""
    shown = f"{LINES}.map(each => (each.matches('.mine') ? '*' : '') + each.lastChild.textContent)"
    eventually(lambda: tab.js(shown) == list(lines))


def say(client, text):
    client.send({"id": text, "text": text}, "say").result(PATIENCE)


def click_leave(tab, agree=True):
    """What the page's dialogs say goes to its ``told``."""
    tab.js("void (window.told = [], alert = confirm = text => (told.push(text), arguments[0]))", agree)
    tab.type("#leave", "\n")


def leave(tab):
    click_leave(tab)
    eventually(lambda: tab.texts("button") == ["Join"])


def draft(tab):
    return tab.js("document.getElementById('words').value")


def test_the_server_alone(programs, visitor):
    url = programs.gunicorn("app:app", "--threads=8", "--pythonpath", APP.parent).url
    first, second, seen = visitor(url, "first"), visitor(url, "second"), Seen()
    second.subscribe("room", seen.body, history=1)
    say(first, "hi")
    eventually(lambda: {"id": "hi", "user": "first", "text": "hi"} in seen and ["first", "second"] in seen)
    for body in ("hi", {"id": "1", "text": ""}, {"id": "1", "text": "x" * 501}):
        with pytest.raises(simpleio.RemoteError, match="at most 500"):
            first.send(body, "say").result(PATIENCE)
    for name, headers in ((" ", {}), ("x" * 31, {}), ("third", {"Sec-Fetch-Site": "cross-site"})):
        assert "Your name" in requests.post(url, {"name": name}, headers=headers, timeout=PATIENCE).text
    assert stat.S_IMODE((programs.folder / "secret.key").stat().st_mode) == 0o600


@pytest.mark.slow
def test_every_tab_and_device_shows_the_room(site, join, new_tab, visitor):
    tab = join(site.url, "first")
    tab.type("#words", "Hello\nunfinished")
    shows(tab, "*Hello")
    other = visitor(site.url, "<i>second</i>")
    say(other, MARKUP)
    tab.driver.refresh()
    assert draft(ready(tab, "first")) == "unfinished"
    tab.driver.get(site.url + "static/chat.css")
    say(other, "While away")
    tab.driver.back()
    for each in (tab, tab.duplicate(), new_tab(site.url), join(elsewhere(site.url), "first")):
        shows(ready(each, "first"), "*Hello", MARKUP, "While away")
        eventually(lambda each=each: each.texts("#online li") == ["<i>second</i>", "first"])
        assert each.texts("img, i, #outgoing li") == []


@pytest.mark.slow
def test_the_next_person_has_nothing_of_the_last(site, join, new_tab):
    watcher, old_form = join(elsewhere(site.url), "watcher"), new_tab(site.url)
    tab = join(site.url, "first")
    tab.type("#words", "Hello\nprivate")
    shows(tab, "*Hello")
    twin, away = ready(tab.duplicate(), "first"), ready(tab.duplicate(), "first")
    away.driver.get(site.url + "static/chat.css")
    leave(tab)
    eventually(lambda: twin.texts("button") == ["Join"])
    eventually(lambda: watcher.texts("#online li") == ["watcher"])
    tab.type("[name=name]", "second\n")
    ready(tab, "second")
    away.driver.back()
    for each in (tab, away):
        shows(ready(each, "second"), "Hello")
        assert draft(each) == ""

    tab.type("#words", "private too")
    old_form.type("[name=name]", "third\n")
    for each in (old_form, tab, away):
        assert draft(ready(each, "third")) == ""


@pytest.mark.slow
def test_pending_lines_outlive_a_cut_a_closed_tab_and_leave(site, join, new_tab, new_link):
    link = new_link(site.url)
    tab = join(link.url, "first")
    link.refuse()
    tab.type("#words", "one\ntwo\n")
    eventually(lambda: tab.texts("#status, .pending span") == ["Reconnecting…", "Sending…", "Sending…"])
    click_leave(tab, agree=False)
    assert "not sent yet" in tab.js("told.join()")
    click_leave(tab)
    eventually(lambda: "still logged in" in tab.js("told.join()"))
    link.restore()
    shows(tab, "*one", "*two")
    assert tab.texts("#outgoing li") == []

    link.refuse()
    tab.type("#words", "three\n")
    tab.driver.close()
    link.restore()
    tab = new_tab(link.url)
    shows(tab, "*one", "*two", "*three")

    tab.driver.execute_cdp_cmd("Network.enable", {})
    tab.driver.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*/messages*"]})
    tab.type("#words", "four\n")
    leave(tab)
    tab = join(link.url, "second")
    tab.type("#words", "five\n")
    shows(tab, "one", "two", "three", "*five")
    leave(tab)
    shows(join(link.url, "first"), "*one", "*two", "*three", "five", "*four")


@pytest.mark.slow
def test_a_crash_keeps_logins_and_a_line_that_runs_twice_shows_once(programs, site, join, visitor):
    tab, other = join(site.url, "first"), visitor(site.url, "second")
    say(other, "before")
    programs.kill(site)
    tab.type("#words", "during\n")
    start(programs, site.port)
    shows(tab, "before", "*during")
    say(other, "before")  # publishes what a second run of its handler would
    say(other, "after")
    shows(tab, "before", "*during", "after")
    tab.driver.refresh()
    shows(ready(tab, "first"), "before", "*during", "after")

    store = f"sqlite:///{programs.folder}/chat.db"
    with closing(simpleio.Server(store, authenticate=lambda request: None)) as server:
        server.topic("room").drop()
    say(other, "afresh")
    shows(tab, "afresh")
    tab.driver.refresh()
    eventually(lambda: tab.texts("#online li") == ["first", "second"])


@pytest.mark.slow
def test_a_long_paste_is_kept_and_right_to_left_lines_keep_their_order(site, join):
    tab = join(site.url, "first")
    tab.driver.execute_cdp_cmd("Input.insertText", {"text": "😀" * 501})
    tab.type("#words", "\n")
    assert draft(tab) == "😀" * 501 and "Too long by 1." in tab.texts("#excess")[0]
    tab.type("#words", "\ue003\n")  # Backspace
    tab.type("#words", "שלום, world!\n")
    shows(tab, "*" + "😀" * 500, "*שלום, world!")
    assert tab.js(f"{LINES}.map(each => getComputedStyle(each.lastChild).direction)") == ["ltr", "rtl"]
    assert tab.texts("#excess") == [""]


@pytest.mark.slow
def test_a_phone_follows_new_lines_after_a_resize_unless_scrolled_up(site, join, visitor):
    tab, other, said = join(site.url, "first"), visitor(site.url, "second"), []

    def gap_after(lines):
        for _ in range(lines):
            said.append(f"line {len(said)}")
            say(other, said[-1])
        shows(tab, *said)
        return tab.js(GAP_BELOW_LAST_LINE)

    for width, height, lines in ((360, 740, 20), (360, 380, 1), (740, 360, 1)):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": True}
        tab.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        assert 0 <= gap_after(lines) < 20
    top = f"{LINES}[10].getBoundingClientRect().top"
    tab.js(f"{LINES}[10].scrollIntoView()")
    before = tab.js(top)
    assert gap_after(2) < 0 and tab.js(top) == pytest.approx(before, abs=1)
    tab.type("#words", "Mine\n")
    said.append("*Mine")
    assert 0 <= gap_after(0) < 20
