"""The page of the Django example, in a real browser."""

import shutil
import sys
from pathlib import Path

import pytest
from support import PATIENCE, eventually, free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
MARKUP = "<img src=x onerror=document.title=1> & ü"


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
