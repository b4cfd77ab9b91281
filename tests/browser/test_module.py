"""simpleio.js in a real browser, on a Flask site with a cookie login."""

import time

import flask
import pytest
from support import PATIENCE, Seen, eventually

import simpleio

pytestmark = pytest.mark.slow

PAGE = """<!doctype html><title>Page</title><link rel="icon" href="data:,">
<script type="module">
import { Client } from "/messages?simpleio.js";
window.got = JSON.parse(sessionStorage.got ?? "[]");
window.statuses = [];
window.stuckAt = sessionStorage.stuckAt;
window.client = new Client("/messages");
client.on("n", async ({ body }) => {
  if (body === window.stuckAt) await new Promise(resolve => (window.stuck = { resolve }));
  got.push(body);
  sessionStorage.got = JSON.stringify(got);
});
client.addEventListener("error", ({ error }) => statuses.push(error.status));
client.addEventListener("missed", () => (window.missed = true));
addEventListener("pageshow", ({ persisted }) => (window.restored = persisted));
addEventListener("pagehide", () => {
  delete window.restored;
  if (window.lastWords) window.sent = client.send(lastWords, { event: "up" });
});
client.connect();
</script>"""

WATCH_THE_NEXT_RUN = """addEventListener("pageshow", () => {
  const { fetch } = window;
  window.fetch = (url, request) => {
    if (JSON.parse(request.body).cursor) window.hasCursor = true;
    return fetch(url, request);
  };
})"""

COUNT_GOODBYES = """void (window.fetch = (fetch => (url, request) => {
  if (JSON.parse(request.body).bye) localStorage.goodbyes = Number(localStorage.goodbyes ?? 0) + 1;
  return fetch(url, request);
})(window.fetch))"""

ASK_ANOTHER_ORIGIN = """import(arguments[0]).then(({ Client }) => {
  const client = new Client(arguments[1], { credentials: "include" });
  const failed = new Promise(resolve => client.addEventListener("error", () => resolve("failed")));
  client.on("n", ({ body }) => body * 2);
  client.connect();
  return Promise.race([failed, client.send("hello", { event: "up" })]);
})"""


@pytest.fixture
def new_site(on_werkzeug, new_server):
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

        @app.before_request
        def refuse():
            if site.refused_client and site.refused_client.encode() in flask.request.get_data():
                site.refusals.add(site.refused_client)
                flask.abort(503)

        site = on_werkzeug(app)
        site.server, site.url, site.got = server, f"http://127.0.0.1:{site.port}/", Seen()
        site.refused_client, site.refusals = None, Seen()
        server.on("up")(lambda message: site.got.body(message) or message.user)
        return site

    return new_site


def connected(tab):
    eventually(lambda: tab.js("window.client?.connected"))
    return tab


def await_goodbyes(site):
    """The pages stay online for a while after that."""

    def have_left(box):
        return all(client.is_page for client in box.state.clients.values())

    eventually(lambda: site.server._runtime().transact("alice", have_left))


def await_held_polls(site, count=1):
    """A poll that is still on its way could arrive after a goodbye with a message, and undo it."""

    def held(box):
        return sum(client.poll_until > box.now for client in box.state.clients.values())

    eventually(lambda: site.server._runtime().transact("alice", held) == count)


def has(tab, bodies):
    eventually(lambda: len(tab.js("window.got ?? []")) >= len(bodies))
    return tab.js("got") == list(bodies)


def test_an_arrow_that_returns_a_part_of_the_page_gives_no_reply(new_site, new_tab):
    site = new_site()
    tab = connected(new_tab(site.url + "login"))

    def reply_of(expression):
        tab.js(f"void client.on('arrow', () => {expression})")
        return site.server.send("alice", event="arrow").result(PATIENCE)

    for expression in [
        "document.body.appendChild(document.createElement('li'))",
        "Object.assign(document.createElement('li'), { expando: 1 })",
        "document.body.appendChild(document.createElement('iframe')).contentDocument.body",
        "document.body.animate([{ opacity: 0 }, { opacity: 1 }], 10)",
        "fetch('/plain')",
    ]:
        assert reply_of(expression) is None
    for expression in "new FormData()", "new File([], 'name')", "[document.body]":
        with pytest.raises(simpleio.RemoteError, match="return plain data, or nothing"):
            reply_of(expression)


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


def places(site):
    """The ids of the clients for which the server keeps messages."""
    return {client.id for client in site.server.mailbox("alice").status().clients}


def go_back(tab):
    tab.driver.back()
    eventually(lambda: tab.js("window.restored !== undefined"))
    assert tab.js("restored"), tab.js("performance.getEntriesByType('navigation')[0].toJSON()")
    return connected(tab)


def test_a_page_returns_from_the_back_forward_cache(new_site, new_tab):
    site = new_site(offline_after=400)
    url = site.url
    tab = connected(new_tab(url + "login"))
    site.server.send("alice", 0, "n").result(PATIENCE)
    id = tab.js("client.id")
    tab.js("window.lastWords = 'leaving'")
    tab.driver.get(url + "plain")
    assert site.got.wait(1) == ["leaving"]
    site.server.send("alice", 1, "n")
    assert has(go_back(tab), [0, 1])
    assert tab.js("sent") == "alice" and site.got == ["leaving"]
    assert places(site) == {id} and not tab.js("window.missed")


def test_a_handler_that_goes_on_after_the_cache_does_not_run_again(new_site, new_tab):
    site = new_site()
    tab = connected(new_tab(site.url + "login"))
    tab.js("window.stuckAt = 0")
    site.server.send("alice", 0, "n")
    eventually(lambda: tab.js("window.stuck"))
    tab.js(WATCH_THE_NEXT_RUN)
    tab.driver.get(site.url + "plain")
    go_back(tab)
    # A request with a cursor shows that the message has come again.
    eventually(lambda: tab.js("client.send(0, { event: 'up' }).then(() => window.hasCursor)"))
    tab.js("window.stuckAt = null, stuck.resolve()")
    site.server.send("alice", 1, "n").result(PATIENCE)
    assert tab.js("got") == [0, 1]


@pytest.mark.parametrize("event", ["resume", "visibilitychange"])
def test_a_returning_page_does_not_reuse_the_next_pages_ids(new_site, new_tab, event):
    site = new_site()
    tab = connected(new_tab(site.url + "login"))
    send_on_return = """document.addEventListener(arguments[0], ({ type }) => {
      if (type === "resume" || !document.hidden) window.sent = client.send("first page", { event: "up" });
    })"""
    tab.js(send_on_return, event)
    tab.driver.get(site.url + "?second")
    connected(tab).js("client.send('second page', { event: 'up' })")
    assert go_back(tab).js("sent") == "alice"
    assert site.got == ["second page", "first page"]


def test_a_closed_tab_says_goodbye_with_its_last_message(new_site, new_tab):
    site = new_site(offline_after=400)
    tab = connected(new_tab(site.url + "login"))
    assert site.server.online() == ["alice"]
    id = tab.js("client.id")
    tab.js("window.lastWords = 'last words'")
    await_held_polls(site)
    tab.driver.close()
    await_goodbyes(site)
    assert site.got.wait(1) == ["last words"]
    assert places(site) == {id}  # it may have been a reload


@pytest.mark.parametrize("last_words", [None, "last words"])
def test_a_page_that_closes_its_client_as_it_leaves_gives_up_its_place(new_site, new_tab, last_words):
    site = new_site(offline_after=400)
    tab = connected(new_tab(site.url + "login"))
    tab.js("addEventListener('pagehide', () => client.close()), window.lastWords = arguments[0]", last_words)
    tab.js("client.send('first words', { event: 'up' })")
    site.server.send("alice", 0, "n").result(PATIENCE)
    await_held_polls(site)
    tab.driver.close()
    await_goodbyes(site)
    if last_words:
        assert site.got.wait(2) == ["first words", last_words]
    else:
        assert places(site) == set()


@pytest.mark.parametrize("is_late", [False, True], ids=["before the client's listener", "after it"])
def test_no_second_goodbye_can_overtake_the_one_with_the_last_message(new_site, new_tab, is_late):
    site = new_site(offline_after=400)
    tab = connected(new_tab(site.url + "login"))
    tab.js("window.lastWords = 'last words'")
    tab.js(COUNT_GOODBYES)
    close_on_leaving = "addEventListener('pagehide', () => client.close())"
    leave = "location.assign('/plain')"
    if is_late:
        tab.js(f"{close_on_leaving}, {leave}")
    else:
        tab.js(f"{close_on_leaving}, client.send('first words', {{ event: 'up' }})")
        tab.js(leave)
    eventually(lambda: "last words" in site.got and tab.driver.title == "Plain")
    assert eventually(lambda: tab.js("localStorage.goodbyes")) == "1"


def test_the_clients_of_a_closed_tab_share_the_keepalive_quota(new_site, new_tab):
    site = new_site(offline_after=400)
    tab = new_tab(site.url + "login?next=/plain")
    two_clients = """import("/messages?simpleio.js").then(({ Client }) => Promise.all([1, 2].map(async n => {
      const client = new Client(`/messages?${n}`);
      addEventListener("pagehide", () => client.send("x".repeat(40_000), { event: "up" }));
      await client.send(n, { event: "up" });
    })))"""
    tab.js(two_clients)
    await_held_polls(site, 2)
    tab.driver.close()
    await_goodbyes(site)
    assert site.got.wait(3)[2:] == ["x" * 40_000]


def test_a_page_that_returns_after_an_hour_is_told_missed(new_site, new_tab):
    site = new_site()
    tab = connected(new_tab(site.url + "login"))
    id = tab.js("client.id")
    tab.js("void (Date.now = (now => () => now() - 3_600_000)(Date.now)), location.reload()")
    eventually(lambda: tab.js("window.missed"))
    assert tab.js("client.id") != id


def test_values_that_json_would_change_are_refused_or_kept_exact(new_site, new_tab):
    site, id = new_site(), 1234567890123456789
    tab = connected(new_tab(site.url + "login"))
    lossy = "[new FormData(), new File(['a'], 'a'), new ArrayBuffer(1), new Date(NaN), document.body]"
    names = tab.js(
        f"Promise.all({lossy}.map(a => client.send({{ a }}, {{ event: 'up' }}).catch(e => e.name)))"
    )
    assert names == ["TypeError"] * 5

    # While the server refuses them, a reply and a message can reach the next page only through its storage.
    site.refused_client = str(id + 1)
    tab.js("void client.on('next', ({ body }) => (client.send(body + 1n, { event: 'up' }), body + 1n))")
    delivery = site.server.send("alice", id, "next")
    site.refusals.wait(2)
    tab.js("window.isOld = true, location.reload()")
    eventually(lambda: tab.js("!window.isOld && Boolean(window.client)"))
    site.refused_client = None
    assert delivery.result(PATIENCE) == id + 1
    assert site.got.wait(1) == [id + 1]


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


def test_a_change_of_user_leaves_the_first_users_messages(new_site, new_tab):
    site = new_site()
    site.server.send_many("alice", ["first", "second"], "n")
    tab = new_tab(site.url + "login?next=/plain")
    tab.js("sessionStorage.stuckAt = 'first'")
    tab.driver.get(site.url)
    eventually(lambda: tab.js("window.stuck"))
    tab.js("fetch('/login?user=bob&next=/plain').then(() => null)")
    tab.js("client.send(0, { event: 'up' }).catch(() => null)")
    tab.js("stuck.resolve()")
    site.server.send("bob", "bob's", "n").result(PATIENCE)
    assert tab.js("got") == ["first", "bob's"]


def test_a_logout_ends_the_flow(new_site, new_tab, monkeypatch):
    site = new_site()
    tab = connected(new_tab(site.url + "login"))
    site.server.send("alice", "before", "n").result(PATIENCE)
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now)  # the browser has a second of this clock to drop its cookie
        new_tab(site.url + "logout")
        eventually(lambda: 401 in tab.js("statuses"))
    delivery = site.server.send("alice", "after", "n")
    tab.js("statuses.length = 0")
    eventually(lambda: 401 in tab.js("statuses"))
    assert tab.js("got") == ["before"] and not delivery.done()
