"""The pages of the Flask and Django examples, in a real browser. Only the chat is in the quick tier."""

import shutil
import sys
from pathlib import Path

import pytest
from support import PATIENCE, eventually, free_port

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


@pytest.mark.slow
def test_the_django_page_shows_a_jobs_progress(programs, new_tab):
    ignore = shutil.ignore_patterns("*.db*")
    shutil.copytree(EXAMPLES / "django_push", programs.folder, dirs_exist_ok=True, ignore=ignore)

    def manage(*arguments):
        return programs.start(
            sys.executable, "manage.py", *arguments, env={"DJANGO_SUPERUSER_PASSWORD": "pw"}
        )

    def run(*arguments):
        assert manage(*arguments).wait(3 * PATIENCE) == 0

    run("migrate")
    run("createsuperuser", "--noinput", "--username=alice", "--email=alice@localhost")
    port = free_port()
    tab = new_tab(programs.serving(manage("runserver", "--noreload", port), port).url)
    tab.type("[name=username]", "alice\tpw\n")
    eventually(lambda: tab.texts("#status") == ["Connected"])
    tab.js("""void new MutationObserver(changes => (window.shown ??= []).push(
        ...changes.filter(each => each.target.localName === "output").map(each => each.addedNodes[0].data)
    )).observe(document.body, { childList: true, subtree: true })""")
    run("report", "alice", MARKUP, "--seconds=0")
    eventually(lambda: tab.texts("output") == ["Done"])
    assert tab.js("shown") == [f"{done} of 10" for done in range(1, 10)] + ["Done"]
    assert tab.js("document.querySelector('progress').value") == 1
    run("notify", "alice", MARKUP)
    eventually(lambda: tab.texts("#jobs li") == ["Done" + MARKUP, MARKUP])
    assert tab.texts("img") == []
