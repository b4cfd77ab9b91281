"""What an application does to simpleio.js: many tabs and clients, changes of user, and hostile settings."""

import hashlib
import json
import random
import threading
import time
from collections import Counter, defaultdict

import flask
import pytest
from support import PATIENCE, Seen, eventually

import simpleio

pytestmark = pytest.mark.slow
in_both = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)

# It runs under a Content-Security-Policy that allows only the site's own scripts and requests.
POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:"
PAGE = """<!doctype html><title>{}</title><link rel="icon" href="data:,">
<script type="module" src="/page.js"></script>"""
SCRIPT = """
import { Client } from "/messages?simpleio.js";
Object.assign(window, { got: [], events: [], held: 0, Client });

// A driver shows each tab that it talks to, so a test says which ones stay hidden.
let hidden = false;
Object.defineProperty(document, "hidden", { get: () => hidden || document.visibilityState === "hidden" });
window.setHidden = value => {
  hidden = value;
  document.dispatchEvent(new Event("visibilitychange", { bubbles: true }));
};

const { fetch } = window;
window.fetch = (url, request) => {
  if (request?.headers.get("Prefer") > "wait=0") {
    held++;
    request.signal.addEventListener("abort", () => held--);
  }
  return fetch(url, request);
};

window.make = options => {
  const client = new Client("/messages", options);
  client.on("n", ({ body }) => void got.push(body));
  for (const type of ["missed", "login"]) client.addEventListener(type, () => events.push(type));
  client.addEventListener("error", ({ error }) => error.name === "TransportError" || events.push(error.name));
  return client;
};
window.start = async options => {
  window.client = make(options);
  await client.send(null, { event: "who" });
  return client.id;
};
if (location.search.includes("walk")) await import("/walk.js");
"""
WALK = """
const page = Math.random();
let [isStale, count] = [false, 0];
const clients = [0, 1].map(which => {
  const client = new Client("/messages", { outbox: true });
  client.on("n", ({ body }) => {
    if (isStale) return new Promise(() => {});
    localStorage[`shown ${Math.random()}`] = JSON.stringify([document.title, `${page} ${which}`, ...body]);
  });
  client.addEventListener("login", () => (isStale = true));
  client.addEventListener("connected", () => (client.knowsItsUser = true));
  client.connect();
  return client;
});
window.isReady = () => clients.every(client => client.connected);
window.write = () => clients.flatMap((client, which) => {
  if (isStale || !client.knowsItsUser) return [];
  const body = [document.title, `${page} ${which}`, count++];
  client.send(body, { event: "up" });
  return [body];
});
"""
WORKER = """import { Client } from "/messages?simpleio.js";
const client = new Client("/messages");
client.on("n", ({ body }) => body * 2);
postMessage(await client.send(null, { event: "who" }));
"""
FILL_STORAGE = """[localStorage, sessionStorage].forEach(area => {
  for (let size = 1 << 22, key = 0; size; ) {
    try { area[key++] = "x".repeat(size); } catch { size >>= 1; }
  }
})"""


@pytest.fixture
def site(on_werkzeug, new_server):
    """An ``outage`` loses all "requests", or the "answers" to those that are not held."""
    app = flask.Flask("site")

    def user():
        return flask.request.cookies.get(f"user{site.port}", "alice")

    server = new_server(authenticate=lambda request: user(), hold=300, offline_after=400)
    app.add_url_rule("/messages", view_func=simpleio.flask.view(server))
    app.add_url_rule("/", "page", lambda: (PAGE.format(user()), {"Content-Security-Policy": POLICY}))
    app.add_url_rule("/plain", "plain", lambda: "<title>Plain</title>")
    scripts = {"page": SCRIPT, "walk": WALK, "worker": WORKER}
    app.add_url_rule("/<name>.js", "js", lambda name: (scripts[name], {"Content-Type": "text/javascript"}))

    @app.before_request
    def refuse():
        if site.outage == "requests" and flask.request.method == "POST":
            flask.abort(503)

    @app.after_request
    def lose_the_answer(response):
        is_lost = site.outage == "answers" and flask.request.headers.get("Prefer") == "wait=0"
        return flask.Response(status=503) if is_lost else response

    site = on_werkzeug(app)
    site.server, site.url, site.outage, site.got = server, f"http://127.0.0.1:{site.port}/", None, Seen()
    site.log_in = lambda tab, name: tab.js(f"void (document.cookie = 'user{site.port}={name}; path=/')")
    server.on("up")(lambda message: site.got.add((message.user, message.body)))
    server.on("who")(lambda message: message.user)
    server.may_subscribe(lambda user, topic: True)
    return site


def loaded(tab):
    eventually(lambda: tab.js("Boolean(window.start)"))
    return tab


def reload(tab):
    tab.driver.refresh()
    return loaded(tab)


def outbox_of(tab):
    return [
        value for key, value in tab.js("Object.entries(localStorage)") if key.startswith("simpleio outbox")
    ]


def age_what_was_not_left(tab):
    """As two minutes do. Firefox may end a closing tab before it has marked its records, like a crash."""
    tab.js("""Object.keys(localStorage).filter(key => key.startsWith("simpleio outbox")).forEach(key => {
      const record = JSON.parse(localStorage[key]);
      if (!record.isLeft) localStorage[key] = JSON.stringify({ ...record, at: record.at - 121_000 });
    })""")


def send(tab, *bodies, client="client"):
    tab.js(f"arguments[0].forEach(body => {client}.send(body, {{ event: 'up' }}))", bodies)


def alices(*bodies):
    return [("alice", body) for body in bodies]


@pytest.mark.parametrize(
    ("browser", "host"),
    [
        ("chromium", "127.0.0.1"),
        ("chromium_without_site_data", "insecure.test"),
        ("firefox", "insecure.test"),
        ("firefox_without_site_data", "127.0.0.1"),
    ],
    indirect=["browser"],
)
def test_of_ten_tabs_the_visible_one_holds_and_an_ordinary_page_loads(site, new_tab, browser, host):
    url, topic, tabs = site.url.replace("127.0.0.1", host), site.server.topic("news"), []
    topic.publish("old", key="state")
    for _ in range(10):
        if tabs:
            tabs[-1].js("setHidden(true)")
        tabs.append(tab := loaded(new_tab(url)))
        tab.js("start().then(() => void client.subscribe('news', ({ body }) => void got.push(body)))")
    assert tab.js("isSecureContext") == (host == "127.0.0.1")
    frozen = tabs[7:9] if hasattr(browser, "execute_cdp_cmd") else []
    for each in frozen:
        each.driver.execute_cdp_cmd("Page.setWebLifecycleState", {"state": "frozen"})
    eventually(lambda: tabs[-1].js("held") == 2)
    assert new_tab(url + "plain").js("document.title") == "Plain"  # no held request ends by itself
    tabs[-1].js("setHidden(true)")
    tabs[0].js("setHidden(false)")
    eventually(lambda: tabs[0].js("held === 2 && got.length"))
    eventually(lambda: sum(tab.js("held") for tab in tabs if tab not in frozen) <= 4)
    site.server.send("alice", "mail", "n")
    topic.publish("new")
    for each in frozen:
        each.driver.execute_cdp_cmd("Page.setWebLifecycleState", {"state": "active"})
    for tab in tabs:
        eventually(lambda tab=tab: sorted(tab.js("got")) == ["mail", "new", "old"])
        assert tab.js("events") == []


@in_both
def test_the_clients_of_a_tab_keep_their_own_places_and_messages(site, new_tab):
    """Each page makes a client that it never uses and one that it closes at once, as StrictMode does."""
    make_four = """(() => {
      make();
      const closed = make();
      closed.connect();
      closed.close();
      window.clients = [make(), make()];
      return Promise.all(clients.map(client => client.send(null, { event: "who" }).then(() => client.id)));
    })()"""
    other, tab = loaded(new_tab(site.url)), loaded(new_tab(site.url))
    other.js("start()")
    ids = tab.js(make_four)
    site.outage = "requests"
    send(tab, "a", client="clients[0]")
    send(tab, "b", client="clients[1]")
    reload(tab)
    site.outage = None
    site.server.send("alice", "meanwhile", "n").result(PATIENCE)
    assert tab.js(make_four) == ids and sorted(site.got) == alices("a", "b")
    eventually(lambda: tab.js("got") == ["meanwhile"] * 2)
    assert tab.js("events") == [] and len(site.server.mailbox("alice").status().clients) == 3

    site.outage = "requests"
    send(tab, "c", client="clients[1]")
    reload(tab)
    site.outage = None
    assert tab.js("start()") == ids[0]  # this page has no second client
    assert site.got.wait(3)[2:] == alices("c")


def test_a_client_is_told_missed_if_the_one_before_it_gave_the_tabs_place_up_unread(site, new_tab):
    tab = loaded(new_tab(site.url))
    tab.js("start()")
    site.outage = "requests"
    reload(tab).js("void (window.brief = make()).connect()")
    tab.js("brief.close({ timeout: 0 })")
    site.outage = None
    tab.js("start()")
    eventually(lambda: tab.js("events") == ["missed"])


def test_what_a_page_of_release_0_2_left_is_taken_over(site, new_tab):
    tab, url, now = loaded(new_tab(site.url)), site.url + "messages", int(time.time() * 1000)
    message = json.dumps({"type": "user", "id": "old.1", "event": "up", "body": "left"})
    queue = [{"id": "old.1", "json": message, "size": 100, "ttl": None}]
    login = hashlib.sha256(b"page alice").hexdigest()[:16]
    page = {"id": "page", "stream": "old", "next": 2, "login": login, "queue": queue, "acks": [], "at": now}
    tab.js("sessionStorage.setItem(...arguments)", f"simpleio page {url} ", json.dumps(page))
    tab.js("localStorage.setItem(...arguments)", f"simpleio left {url} page", str(now))
    assert tab.js("start()") == "page" and site.got == alices("left")


def test_a_duplicated_tab_does_not_share_the_waiting_id(site, new_tab):
    tab = loaded(new_tab(site.url))
    id = tab.js("start()")
    twin = loaded(reload(tab).duplicate())
    assert tab.js("start()") == id != twin.js("start()")
    eventually(lambda: twin.js("events") == ["missed"])


@pytest.mark.parametrize("options", [{}, {"clientId": "desk"}], ids=["random id", "chosen id"])
def test_an_outbox_waits_for_its_own_user_and_is_then_erased(site, new_tab, options):
    options = {"outbox": True, **options}
    tab = loaded(new_tab(site.url))
    id = tab.js("start(arguments[0])", options)
    site.outage = "answers"
    send(tab, "ran")
    site.got.wait(1)
    site.outage = "requests"
    send(tab, "waited")
    tab.driver.close()

    tab = loaded(new_tab(site.url))
    site.log_in(tab, "bob")
    site.outage = None
    tab.js("start(arguments[0])", options)
    assert len(outbox_of(tab)) == 1 and site.got == alices("ran")
    ids = Seen()
    site.server.on("up")(
        lambda message: ids.add(message.client_id) or site.got.add((message.user, message.body))
    )
    site.log_in(tab, "alice")
    tab = loaded(new_tab(site.url))
    tab.js("start(arguments[0])", options)
    eventually(lambda: not outbox_of(tab))
    assert site.got == alices("ran", "waited") and ids == [id]
    assert tab.js("client.send(null, { event: 'who' })") == "alice"


def leave_and_return(tab):
    """As through the back/forward cache, which browsers use when they like. A run and a stream begin."""
    tab.js("['pagehide', 'pageshow'].forEach(type => dispatchEvent(new Event(type)))")


def test_a_tab_that_sends_what_a_page_left_does_not_close_the_page_that_has_its_id_now(site, new_tab):
    tab = loaded(new_tab(site.url))
    id = tab.js("start({ outbox: true })")
    site.outage = "requests"
    leave_and_return(tab)  # so the server never hears of this run
    send(tab, "left")
    left = reload(tab).js("Object.entries(localStorage).find(([key]) => key.startsWith('simpleio outbox'))")
    site.outage = None
    assert tab.js("start({ outbox: true })") == id

    other = loaded(new_tab(site.url))
    other.js("localStorage.setItem(...arguments)", *left)  # it read the record before the new page erased it
    other.js("start()")
    eventually(lambda: not outbox_of(other))
    tab.js("client.send('later', { event: 'up' })")
    site.server.send("alice", 1, "n")
    eventually(lambda: tab.js("got") == [1])
    assert site.got == alices("left", "later") and tab.js("events") == []


@pytest.mark.parametrize("is_online", [True, False], ids=["online", "offline"])
def test_a_page_that_returns_while_another_tab_sends_for_it_learns_the_real_outcome(site, new_tab, is_online):
    began, may_end = threading.Event(), threading.Event()

    @site.server.on("pay")
    def pay(message):
        began.set()
        may_end.wait(PATIENCE)
        raise simpleio.Reject("declined")

    tab = loaded(new_tab(site.url))
    tab.js("start({ outbox: true })")
    tab.js("void (window.online = fetch, window.fetch = () => Promise.reject(new TypeError('offline')))")
    tab.js("void (window.outcome = client.send(1, { event: 'pay' }).catch(error => error.name))")
    send(tab, "behind it")
    tab.js("dispatchEvent(new Event('pagehide'))")
    other = loaded(new_tab(site.url))
    other.js("void make().connect()")
    assert began.wait(PATIENCE)
    tab.js("(arguments[0] && (window.fetch = online), dispatchEvent(new Event('pageshow')))", is_online)
    time.sleep(1.2)  # so the answer to the other tab ends at this message
    may_end.set()
    time.sleep(0.5)  # for whatever that tab says next
    tab.js("(window.fetch = online, dispatchEvent(new Event('online')))")
    assert tab.js("outcome") == "RemoteError" and site.got.wait(1) == alices("behind it")


def test_a_page_that_returns_to_a_stale_record_takes_no_refusal_for_a_success(site, new_tab):
    @site.server.on("pay")
    def pay(message):
        time.sleep(1.2)  # so the next message takes another request, after which this reply is forgotten
        raise simpleio.Reject("declined")

    tab = loaded(new_tab(site.url))
    tab.js("start({ outbox: true })")
    tab.js("void (window.online = fetch, window.fetch = () => Promise.reject(new TypeError('offline')))")
    tab.js("void (window.outcome = client.send(1, { event: 'pay' }).catch(error => error.message))")
    send(tab, "behind it")
    tab.js("dispatchEvent(new Event('pagehide'))")
    other = loaded(new_tab(site.url))
    other.js("void (window.stale = { ...localStorage }, (window.client = make()).connect())")
    eventually(lambda: not outbox_of(other))
    # As a second courier does that read the record before the first had settled it.
    other.js("client.close().then(() => void Object.assign(localStorage, stale))")
    tab.js("(window.fetch = online, dispatchEvent(new Event('pageshow')))")
    assert "unknown" in (tab.js("outcome") or "a success") and site.got == alices("behind it")


@in_both
def test_what_a_closed_tab_wrote_between_its_returns_arrives_in_order(site, new_tab):
    tab = loaded(new_tab(site.url))
    tab.js("start({ outbox: true })")
    site.outage = "requests"
    for number in range(8):
        send(tab, number)
        leave_and_return(tab)
    tab.driver.close()
    site.outage = None
    age_what_was_not_left(tab := loaded(new_tab(site.url)))
    tab.js("start()")
    assert site.got.wait(8) == alices(*range(8))


@in_both
def test_one_tab_finds_another_login_and_the_others_ask_again(site, new_tab):
    mail, topics, left = (loaded(new_tab(site.url)) for _ in range(3))
    mail.js("start()")
    left.js("start()")
    left.driver.get(site.url + "plain")
    site.server.topic("news").publish("state", key="key")
    topics.js("void make().subscribe('news', ({ body }) => void got.push(body))")
    eventually(lambda: topics.js("held && got.length") and mail.js("held"))

    tab = loaded(new_tab(site.url))
    site.log_in(tab, "bob")
    tab.js("start()")
    eventually(lambda: "login" in mail.js("events"))
    eventually(lambda: "login" in topics.js("events"))
    assert "login" not in tab.js("events") and mail.js("events").count("login") == 1
    left.driver.back()
    loaded(left).js("window.client ? null : start()")  # if the browser did not keep the page
    eventually(lambda: "login" in left.js("events") or left.js("document.title") == "bob")


def test_back_to_a_page_in_the_http_cache_fires_login(site, new_tab):
    tab = loaded(new_tab(site.url))
    tab.js("start()")
    tab.js(
        "void navigator.locks.request('keeps it out of the back/forward cache', () => new Promise(() => {}))"
    )
    tab.js("void open('/plain')")  # and so does this
    tab.driver.get(site.url + "plain")
    site.log_in(tab, "bob")
    tab.driver.back()
    assert loaded(tab).js("[document.title, typeof client]") == ["alice", "undefined"]
    tab.js("start()")
    assert "login" in tab.js("events")


@in_both
def test_it_works_with_storage_full_and_says_what_is_at_risk(site, new_tab):
    tab = loaded(new_tab(site.url))
    tab.js(FILL_STORAGE)
    try:
        tab.js("start({ outbox: true })")
        tab.js("client.send('a', { event: 'up' })")
        assert "QueueFull" in tab.js("events")
        reload(tab).js("start({ outbox: true })")
        site.server.send("alice", 1, "n").result(PATIENCE)
        assert tab.js("got") == [1] and site.got == alices("a")
    finally:
        tab.js("localStorage.clear()")


@in_both
def test_it_works_in_a_worker(site, new_tab):
    tab = loaded(new_tab(site.url))
    ask = "new Promise(done => ((window.w = new Worker('/worker.js', { type: 'module' })).onmessage = done))"
    assert tab.js(f"{ask}.then(event => event.data)") == "alice"
    assert site.server.send("alice", 21, "n").result(PATIENCE) == 42


def test_it_works_on_a_page_with_a_login_in_its_url(site, new_tab):
    assert loaded(new_tab(site.url.replace("//", "//name:secret@"))).js("start()")


def test_a_page_with_a_chosen_id_stays_online_across_a_link(site, new_tab):
    tab = loaded(new_tab(site.url))
    tab.js("start({ clientId: 'desk' })")
    eventually(lambda: tab.js("held"))
    before = time.time()
    tab.driver.get(site.url + "plain")

    def left(box):
        (client,) = box.state.clients.values()
        return client.is_page and client.chosen and client.live_until

    assert eventually(lambda: site.server._runtime().transact("alice", left)) >= before + 10


class Walk:
    """Does at random what people do to pages, and notes what was sent in each direction."""

    def __init__(self, site, new_tab, seed):
        self.site, self.new_tab, self.random = site, new_tab, random.Random(seed)
        self.url, self.user = site.url + "?walk", "alice"
        self.tabs, self.written, self.pushed, self.depth = [], [], [], Counter()
        self.open(None)

    def step(self):
        tab = self.random.choice(self.tabs)
        self.written += tab.js("window.write?.() ?? []")
        self.pushed.append([self.user, len(self.pushed)])
        self.site.server.send(self.user, self.pushed[-1], "n")
        moves = [self.open, self.duplicate] if len(self.tabs) < 3 else []
        moves += [self.close] * 2 if len(self.tabs) > 1 else []
        moves += [self.back] * 2 if self.depth[tab] else []
        self.random.choice([*moves, self.reload, self.link, self.outage, self.outage, self.change_user])(tab)

    def settle(self, tab):
        eventually(lambda: tab.js("Boolean(window.write)"))
        eventually(lambda: self.site.outage or tab.js("isReady()"))

    def open(self, _):
        self.tabs.append(self.new_tab(self.url))
        self.settle(self.tabs[-1])

    def duplicate(self, tab):
        self.tabs.append(tab.duplicate())
        self.settle(self.tabs[-1])

    def close(self, tab):
        self.tabs.remove(tab)
        tab.driver.close()

    def reload(self, tab):
        tab.driver.refresh()
        self.settle(tab)

    def link(self, tab):
        tab.driver.get(f"{self.url}{self.random.random()}")
        self.depth[tab] += 1
        self.settle(tab)

    def back(self, tab):
        tab.driver.back()
        self.depth[tab] -= 1
        self.settle(tab)

    def outage(self, _):
        self.site.outage = None if self.site.outage else self.random.choice(["requests", "answers"])

    def change_user(self, tab):
        """A page that has never reached the server cannot know whose it is, so those are reloaded too."""
        self.user = "bob" if self.user == "alice" else "alice"
        unsure = [each for each in self.tabs if each is not tab and not each.js("isReady()")]
        for each in unsure:
            each.driver.get(self.site.url + "plain")
        self.site.log_in(tab, self.user)
        for each in [*unsure, tab]:
            self.link(each)
            self.depth[each] = 1 if each is tab and not self.site.outage else 0


@pytest.mark.parametrize(("browser", "seed"), [("chromium", 1), ("firefox", 2)], indirect=["browser"])
def test_a_random_walk_loses_repeats_and_leaks_nothing(site, new_tab, seed):
    walk = Walk(site, new_tab, seed)
    for _ in range(30):
        walk.step()
    for tab in list(walk.tabs):
        walk.close(tab)
    site.outage = None
    plain = new_tab(site.url + "plain")
    age_what_was_not_left(plain)

    def shown():
        return plain.js(
            "Object.entries(localStorage).filter(([k]) => /^shown/.test(k)).map(e => JSON.parse(e[1]))"
        )

    for user in ("alice", "bob"):
        site.log_in(plain, user)
        walk.open(None)
        written = {tuple(body) for body in walk.written if body[0] == user}
        pushed = {number for name, number in walk.pushed if name == user}
        assert written and pushed
        eventually(lambda written=written: written <= {tuple(body) for _, body in list(site.got)})
        eventually(lambda pushed=pushed: pushed <= {number for *_, number in shown()})
        eventually(lambda user=user: not any(user in record for record in outbox_of(plain)), 2 * PATIENCE)
        walk.close(walk.tabs[0])

    assert sorted(body for _, body in site.got) == sorted(walk.written)
    by_sender = defaultdict(list)
    for user, (author, sender, number) in site.got:
        assert user == author
        by_sender[sender].append(number)
    assert all(numbers == sorted(numbers) for numbers in by_sender.values())
    assert all(viewer == addressee for viewer, _, addressee, _ in shown())
    assert max(Counter((client, number) for _, client, _, number in shown()).values()) == 1
