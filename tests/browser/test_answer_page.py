"""examples/streamed_answer, in a real browser."""

import sys
from pathlib import Path

import pytest
from support import eventually, free_port

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/streamed_answer"
OPENING = "I am a stand-in for a model, so I can only repeat:\n\n"

# The example, with a model that holds back a token with a "|" until the test makes a file of that name.
GATED = """
    import asyncio, os
    import app as example
    from app import app

    async def model(question):
        for token in question.split():
            while "|" in token and not os.path.exists(token):
                await asyncio.sleep(0.01)
            yield token + " "

    example.stand_in_model = model
"""


@pytest.fixture
def start(programs):
    """Each start has the same port and store."""
    port = free_port()
    programs.write("gated.py", GATED)

    def start(app="gated:app"):
        options = [f"--app-dir={EXAMPLE}", f"--port={port}", "--log-level=warning"]
        return programs.serving(programs.start(sys.executable, "-m", "uvicorn", *options, app), port)

    return start


def ask(tab, question):
    eventually(lambda: not tab.js("document.querySelector('button').disabled"))
    tab.js("document.querySelector('textarea').value = arguments[0]", question)
    tab.js("document.querySelector('button').click()")


def answers(tab):
    return tab.js("""[...document.querySelectorAll("article")].map(
        each => [each.querySelector("p").textContent, each.querySelector("small").textContent])""")


def shows(tab, *expected):
    eventually(lambda: answers(tab) == list(map(list, expected)))


def test_an_answer_is_whole_after_a_reload_back_a_second_tab_and_a_cut(start, programs, new_link, new_tab):
    link = new_link(start().url)
    tab = new_tab(link.url)
    ask(tab, "a |b |c |d")
    shows(tab, ("a ", "Writing…"))
    tab.driver.refresh()
    shows(tab, ("a ", "Writing…"))

    tab.driver.get(link.url + "openapi.json")
    (programs.folder / "|b").touch()
    tab.driver.back()
    shows(tab, ("a |b ", "Writing…"))
    second = new_tab(link.url)
    shows(second, ("a |b ", "Writing…"))

    link.refuse()
    eventually(lambda: second.texts("[role=alert]") == ["Reconnecting…"])
    (programs.folder / "|c").touch()
    link.restore()
    shows(second, ("a |b |c ", "Writing…"))
    (programs.folder / "|d").touch()
    for each in second, tab:
        shows(each, ("a |b |c |d ", "Finished"))


def test_a_killed_servers_answer_is_interrupted_and_a_slow_one_is_not(start, programs, new_tab):
    site = start()
    tab = new_tab(site.url)
    ask(tab, "a |b")
    shows(tab, ("a ", "Writing…"))
    programs.kill(site)
    ask(tab, "c |d")  # it waits for the server
    start()
    shows(tab, ("c ", "Writing…"), ("a ", "Interrupted"))
    tab.driver.refresh()
    shows(tab, ("c ", "Writing…"), ("a ", "Interrupted"))
    (programs.folder / "|d").touch()
    shows(tab, ("c |d ", "Finished"), ("a ", "Interrupted"))


def test_text_stays_text_whole_and_private(start, programs, new_server, new_tab):
    site = start("app:app")
    tab = new_tab(site.url)
    ask(tab, "x" * 10_001)
    eventually(lambda: "10,000" in tab.texts("[role=alert]")[0])
    assert tab.js("document.querySelector('textarea').value.length") == 10_001

    question = "<img src=x onerror=document.title=1>\nמה השעה?\n".ljust(10_000, "x")
    ask(tab, question)
    shows(tab, (OPENING + question, "Finished"))
    assert tab.texts("h2") == [question] and tab.texts("img") == []

    server = new_server(f"sqlite:///{programs.folder}/answers.db")
    (name,) = [each for each in server.topics() if each.startswith("answers:")]
    other = new_tab(site.url.replace("127.0.0.1", "localhost"))  # another host has other cookies
    assert other.js("fetch('/messages?topic=' + arguments[0]).then(each => each.status)", name) == 403

    server.topic(name, keep=3).publish({"id": "another"}, event="end")
    server.topic(name).publish({"id": "last", "text": "Last"}, event="question")
    tab.driver.refresh()
    eventually(lambda: tab.texts("h2") == ["Last"])  # with no tail of the answer that was trimmed
    server.topic(name).drop()
    shows(tab)

    tab.driver.delete_all_cookies()
    ask(tab, "Who am I?")
    eventually(lambda: tab.texts("body") == ["Allow cookies, and reload."])
