"""simpleio.js in a real browser, on a Flask site with a cookie login."""

import threading

import flask
import pytest
from support import PATIENCE, Seen, eventually
from werkzeug.serving import make_server

import simpleio

PAGE = """<!doctype html><title>Page</title><link rel="icon" href="data:,">
<script type="module">
import { Client } from "/messages?simpleio.js";
window.got = JSON.parse(sessionStorage.got ?? "[]");
window.statuses = [];
window.client = new Client("/messages");
client.on("n", async ({ body }) => {
  if (body === window.stuckAt) await new Promise(() => (window.stuck = true));
  got.push(body);
  sessionStorage.got = JSON.stringify(got);
});
client.addEventListener("error", ({ error }) => statuses.push(error.status));
client.connect();
</script>"""

ASK_ANOTHER_ORIGIN = """import(arguments[0]).then(({ Client }) => {
  const client = new Client(arguments[1], { credentials: "include" });
  const failed = new Promise(resolve => client.addEventListener("error", () => resolve("failed")));
  client.on("n", ({ body }) => body * 2);
  client.connect();
  return Promise.race([failed, client.send("hello", { event: "up" })]);
})"""


@pytest.fixture
def new_site(stack, new_server):
    def new_site(stream=True, **options):
        app = flask.Flask("site")
        app.secret_key = "key"
        server = new_server(authenticate=lambda request: flask.session.get("user"), **options)
        app.add_url_rule("/messages", view_func=simpleio.flask.view(server, stream=stream))
        app.add_url_rule("/", "page", lambda: PAGE)
        app.add_url_rule("/plain", "plain", lambda: "<title>Plain</title>")

        @app.get("/login")
        def login():
            flask.session["user"] = flask.request.args.get("user", "alice")
            return flask.redirect(flask.request.args.get("next", "/"))

        @app.get("/logout")
        def logout():
            server.disconnect(flask.session.pop("user"))
            return "out"

        site = make_server("127.0.0.1", 0, app, threaded=True)
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(site.shutdown)
        site.server, site.url, site.got = server, f"http://127.0.0.1:{site.port}/", Seen()
        server.on("up")(lambda message: site.got.body(message) or message.user)
        return site

    return new_site


def connected(tab):
    eventually(lambda: tab.js("window.client?.connected"))
    return tab


def has(tab, bodies):
    eventually(lambda: len(tab.js("window.got ?? []")) >= len(bodies))
    return tab.js("got") == list(bodies)


@pytest.mark.parametrize("stream", [True, False], ids=["streams", "polls"])
def test_a_reload_in_mid_flow_loses_nothing(new_site, new_tab, stream):
    site = new_site(stream)
    tab = connected(new_tab(site.url + "login"))
    tab.js("window.stuckAt = 50")
    deliveries = site.server.send_many("alice", range(100), "n")
    eventually(lambda: tab.js("window.stuck"))
    tab.js("void client.send('last words', { event: 'up' }), location.reload()")
    deliveries += site.server.send_many("alice", range(100, 200), "n")
    for delivery in deliveries:
        delivery.result(PATIENCE)
    assert tab.js("got") == list(range(200))
    assert site.got.wait(1) == ["last words"]


def test_what_one_user_left_unsent_is_not_sent_as_the_next(new_site, new_tab):
    site, tries = new_site(), Seen()

    @site.server.on("private")
    def private(message):
        tries.add(message.user)
        raise simpleio.Retry(after=0.05)

    tab = connected(new_tab(site.url + "login"))
    tab.js("void client.send('hers', { event: 'private' })")
    tries.wait(1)
    tab.driver.get(site.url + "login?user=bob")
    assert connected(tab).js("client.send('his', { event: 'up' })") == "bob"
    assert set(tries) == {"alice"}


def test_going_offline_and_back_resumes(new_site, new_tab, new_link):
    site = new_site()
    link = new_link(site.url)
    tab = connected(new_tab(link.url + "login"))
    site.server.send("alice", 0, "n").result(PATIENCE)

    def set_offline(offline):
        conditions = {"offline": offline, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        tab.driver.execute_cdp_cmd("Network.enable", {})
        tab.driver.execute_cdp_cmd("Network.emulateNetworkConditions", conditions)

    set_offline(True)
    link.refuse()  # the emulation leaves open responses alone
    eventually(lambda: not tab.js("client.connected"))
    site.server.send_many("alice", range(1, 20), "n")
    tab.js("void (window.sent = Promise.all([1, 2, 3].map(n => client.send(n, { event: 'up' }))))")
    link.restore()
    set_offline(False)
    assert tab.js("sent") == ["alice"] * 3 and site.got == [1, 2, 3]
    assert has(connected(tab), range(20))


@pytest.mark.parametrize("host", ["127.0.0.1", "insecure.test"], ids=["web locks", "plain http"])
def test_ten_tabs_leave_room_for_an_ordinary_page(new_site, new_tab, host):
    site = new_site(hold=300, offline_after=400)  # no held poll ends by itself, to let the page through
    url = site.url.replace("127.0.0.1", host)
    tabs = [connected(new_tab(url + "login")) for _ in range(10)]
    assert tabs[0].js("isSecureContext") == (host == "127.0.0.1")
    assert new_tab(url + "plain").js("document.title") == "Plain"
    assert all(tab.js("client.connected") for tab in tabs)
    site.server.send_many("alice", range(20), "n")
    assert all(has(tab, range(20)) for tab in tabs)
    assert tabs[-1].js("client.send(1, { event: 'up' })") == "alice"


def test_a_closed_tab_says_goodbye(new_site, new_tab):
    site = new_site(offline_after=400)
    tab = connected(new_tab(site.url + "login"))
    assert site.server.online() == ["alice"]
    tab.driver.close()
    eventually(lambda: site.server.online() == [])


def test_a_page_on_another_origin_works_only_if_listed(new_site, new_tab):
    listed, other = new_site(), new_site()  # they differ only in port, so the login's cookie goes with both
    site = new_site(cors_origins=[listed.url])
    url = site.url + "messages"
    new_tab(site.url + "login?next=/plain")

    tab = new_tab(other.url + "plain")
    assert tab.js(ASK_ANOTHER_ORIGIN, "/messages?simpleio.js", url) == "failed"
    poll = (
        "fetch(arguments[0], { mode: arguments[1], credentials: 'include' }).then(r => r.type, e => e.name)"
    )
    assert tab.js(poll, url + "?client=1", "cors") == "TypeError"
    assert tab.js(poll, url + "?client=2", "no-cors") in ("opaque", "TypeError")
    assert site.got == [] and site.server.online() == []

    assert new_tab(listed.url + "plain").js(ASK_ANOTHER_ORIGIN, url + "?simpleio.js", url) == "alice"
    assert site.server.send("alice", 21, "n").result(PATIENCE) == 42


def test_a_logout_ends_the_flow(new_site, new_tab):
    site = new_site()
    tab = connected(new_tab(site.url + "login"))
    site.server.send("alice", "before", "n").result(PATIENCE)
    new_tab(site.url + "logout")
    eventually(lambda: 401 in tab.js("statuses"))
    delivery = site.server.send("alice", "after", "n")
    tab.js("statuses.length = 0")
    eventually(lambda: 401 in tab.js("statuses"))
    assert tab.js("got") == ["before"] and not delivery.done()
