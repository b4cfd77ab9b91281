"""The page of examples/django_push, in a real browser. ``localhost`` has other cookies: a second device."""

import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support import PATIENCE, eventually, free_port

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/django_push"
MARKUP = "<img src=x onerror=document.title=1> & ü"
USERS = """
from django.contrib.auth.models import User
for name in ("alice", "bob"):
    User.objects.create_user(name, password="pw")
"""


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    ignore = shutil.ignore_patterns("*.db*", "*.key", ".venv")
    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True, ignore=ignore)
    for command in (["migrate"], ["shell", "-c", USERS]):
        subprocess.run([sys.executable, "manage.py", *command], cwd=folder, check=True)
    return folder


class Site:
    def __init__(self, programs):
        self._programs, self._port = programs, free_port()
        self.url, self.elsewhere = (f"http://{host}:{self._port}/" for host in ("127.0.0.1", "localhost"))

    def manage(self, *arguments, **options):
        return self._programs.start(sys.executable, "manage.py", *arguments, **options)

    def start(self):
        self._process = self._programs.serving(self.manage("runserver", "--noreload", self._port), self._port)

    def kill(self):
        self._programs.kill(self._process)

    def begin(self, user, title):
        """A job whose first step outlasts the test."""
        hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's & would ignore it
        return self.manage("report", user, title, "--seconds=9999", preexec_fn=hear_ctrl_c)

    def finish(self, user, title):
        assert self.manage("report", user, title, "--seconds=0").wait(PATIENCE) == 0


@pytest.fixture
def site(programs, migrated):
    shutil.copytree(migrated, programs.folder, dirs_exist_ok=True)
    site = Site(programs)
    site.start()
    return site


def jobs(tab):
    shown = "[...document.querySelectorAll('article')].map(row => row.innerText.split(/\\n+/))"
    return [tuple(row) for row in tab.js(shown)]


def is_in_as(tab, user):
    return tab.texts("bdi, #status") == [user, "Connected"]


def log_in(tab, user):
    eventually(lambda: tab.texts("h1") == ["Log in"])
    tab.type("[name=username]", f"{user}\tpw\n")
    eventually(lambda: is_in_as(tab, user))
    return tab


def log_out(tab, *others):
    """The other tabs follow, well before a held request would end."""
    tab.type("button", "\n")
    eventually(lambda: all(each.texts("h1") == ["Log in"] for each in (tab, *others)), timeout=10)


def test_every_page_shows_the_true_state(site, new_tab):
    tab = log_in(new_tab(site.url), "alice")
    site.finish("alice", MARKUP)
    eventually(lambda: jobs(tab) == [(MARKUP, "Done")])
    assert tab.texts("img") == [] and tab.js("document.querySelector('progress').value") == 1

    tab.driver.get(site.url + "nowhere")
    site.begin("alice", "Second")
    both = [("Second", "Running at step 0 of 10"), (MARKUP, "Done")]
    tab.driver.back()
    eventually(lambda: jobs(tab) == both)
    tab.driver.refresh()
    eventually(lambda: jobs(tab) == both)
    twin, device = new_tab(site.url), log_in(new_tab(site.elsewhere), "alice")
    eventually(lambda: jobs(twin) == jobs(device) == both)

    log_out(tab, twin)
    site.finish("alice", "Third")
    eventually(lambda: jobs(device) == [("Third", "Done"), *both])
    site.manage("shell", "-c", "from notes.messaging import server; server.topic('jobs:1').drop()")
    eventually(lambda: jobs(device) == [])


def test_the_next_person_never_sees_the_last_ones_jobs(site, new_tab):
    site.finish("alice", "Private")
    tab = log_in(new_tab(site.url), "alice")
    older, left = new_tab(site.url), new_tab(site.url)
    eventually(lambda: jobs(tab) == jobs(older) == jobs(left) == [("Private", "Done")])
    left.driver.get(site.url + "nowhere")

    log_out(tab, older)
    log_in(tab, "bob")
    site.finish("bob", "Mine")
    left.driver.back()
    assert ("Private", "Done") not in jobs(left)
    eventually(lambda: jobs(tab) == jobs(left) == [("Mine", "Done")])
    assert is_in_as(left, "bob")
    status = "fetch(`/messages?topic=jobs:${arguments[0]}`).then(response => response.status)"
    assert (tab.js(status, 1), tab.js(status, 2)) == (403, 200)


def test_an_older_tabs_form_leads_back_to_the_page(site, new_tab):
    def try_again(tab):
        eventually(lambda: tab.texts("a") == ["Try again"])
        tab.type("a", "\n")
        eventually(lambda: is_in_as(tab, "alice"))

    older = new_tab(site.url)
    tab = log_in(new_tab(site.url), "alice")
    older.type("[name=username]", "bob\tpw\n")
    try_again(older)

    tab.driver.delete_cookie("csrftoken")  # like a login, this spoils the form's token, but the page stays
    tab.type("button", "\n")
    try_again(tab)
    log_out(tab, older)


def test_an_interrupted_job_says_so_and_a_slow_one_does_not(site, new_tab):
    tab, processes = log_in(new_tab(site.url), "alice"), []
    for title in ("Slow", "Ctrl-C", "Killed"):
        processes.append(site.begin("alice", title))
        eventually(lambda: len(jobs(tab)) == len(processes))
    processes[1].send_signal(signal.SIGINT)
    processes[2].kill()
    stopped = [(title, "Interrupted at step 0 of 10") for title in ("Killed", "Ctrl-C")]
    eventually(lambda: jobs(tab) == [*stopped, ("Slow", "Running at step 0 of 10")])
    tab.driver.refresh()
    eventually(lambda: jobs(tab) == [*stopped, ("Slow", "Running at step 0 of 10")])


def test_the_page_and_its_login_outlast_a_restart(site, new_tab):
    tab = log_in(new_tab(site.url), "alice")
    site.begin("alice", "Slow")
    eventually(lambda: jobs(tab))
    site.kill()
    eventually(lambda: jobs(tab) == [("Slow", "Last seen at step 0 of 10")])
    assert tab.texts("#status") == ["Reconnecting…"]
    site.finish("alice", "Meanwhile")
    site.start()
    eventually(lambda: jobs(tab) == [("Meanwhile", "Done"), ("Slow", "Running at step 0 of 10")])
    tab.driver.refresh()
    eventually(lambda: is_in_as(tab, "alice"))


def test_a_title_has_its_own_direction_and_wraps(site, new_tab):
    site.finish("alice", "דוח חודשי (Q3) " + "x" * 500)
    tab = log_in(new_tab(site.url), "alice")
    eventually(lambda: jobs(tab))
    directions = (
        "[...document.querySelectorAll('article :is(b, span)')].map(x => getComputedStyle(x).direction)"
    )
    assert tab.js(directions) == ["rtl", "ltr"]
    assert tab.js("document.documentElement.scrollWidth <= innerWidth")
