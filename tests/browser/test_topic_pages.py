"""Topics in a real browser: with simpleio.js, with a bare EventSource, and with htmx."""

from pathlib import Path

import flask
import pytest
from support import eventually, free_port

import simpleio

pytestmark = pytest.mark.slow

NPM = Path(__file__).parents[2] / "build/htmx/node_modules"

MODULE = """<script type="module">
import { Client } from "/messages?simpleio.js";
const add = text => list.append(Object.assign(document.createElement("li"), { textContent: text }));
window.subscription = new Client("/messages").subscribe("news", ({ body }) => add(body), { since: "SINCE" });
subscription.addEventListener("missed", () => add("missed"));
addEventListener("pageshow", ({ persisted }) => (window.restored = persisted));
</script><ul id="list"></ul>"""

EVENT_SOURCE = """<ul id="list"></ul><script>
const source = new EventSource("STREAM");
source.onmessage = ({ data }) => list.insertAdjacentHTML("beforeend", data);
source.onerror = () => window.ends++;
</script>"""

HTMX = """<script src="/npm/htmx.org/dist/htmx.js"></script><script src="/npm/htmx-ext-sse/sse.js"></script>
<script>addEventListener("htmx:sseError", () => window.ends++)</script>
<ul hx-ext="sse" sse-connect="STREAM" sse-swap="message" hx-swap="beforeend"></ul>"""


def site_of(page):
    app = flask.Flask("site", static_folder=NPM, static_url_path="/npm")
    app.add_url_rule("/", "page", lambda: f"<!doctype html><script>window.ends = 0</script>{page}")
    app.add_url_rule("/plain", "plain", lambda: "<title>Plain</title>")
    return app


def shows(tab, expected):
    eventually(lambda: len(tab.texts("li")) >= len(expected))
    return tab.texts("li") == list(expected)


@pytest.fixture
def new_site(on_werkzeug, new_server):
    def new_site(stream=True):
        server = new_server(authenticate=lambda request: request.cookies.get("user", "alice"))
        server.may_subscribe(lambda user, topic: True)
        topic = server.topic("news")
        app = site_of(MODULE.replace("SINCE", topic.position()))
        app.add_url_rule("/messages", view_func=simpleio.flask.view(server, stream=stream))
        return server, topic, on_werkzeug(app).port

    return new_site


@pytest.mark.parametrize("stream", [True, False], ids=["streams", "polls"])
def test_more_tabs_than_connections_follow_a_topic_with_no_mailbox(new_site, new_tab, stream):
    server, topic, port = new_site(stream)
    topic.publish("a")
    tabs = [new_tab(f"http://127.0.0.1:{port}/") for _ in range(7)]
    assert shows(tabs[-1], "a")
    topic.publish("b")
    assert shows(tabs[-1], "ab") and shows(tabs[0], "ab")
    assert not server.online()


@pytest.mark.parametrize("host", ["127.0.0.1", "insecure.test"], ids=["web locks", "plain http"])
def test_a_subscription_returns_from_the_back_forward_cache(new_site, new_tab, host):
    _, topic, port = new_site()
    tab = new_tab(f"http://{host}:{port}/")
    topic.publish("a", key="status")
    assert shows(tab, "a")
    tab.driver.get(f"http://{host}:{port}/plain")
    topic.publish("b")
    tab.driver.back()
    assert shows(tab, "ab") and tab.js("restored")

    tab.driver.get(f"http://{host}:{port}/plain")
    tab.js("document.cookie = 'user=bob'")
    tab.driver.back()
    assert shows(tab, ["a", "b", "missed", "a"])


@pytest.mark.parametrize("page", [EVENT_SOURCE, HTMX], ids=["EventSource", "htmx"])
def test_a_plain_stream_resumes_across_a_restart_and_an_outage_of_the_store(
    page, stack, programs, new_link, new_server, on_werkzeug, new_tab
):
    if page is HTMX and not (NPM / "htmx-ext-sse").exists():
        pytest.skip("htmx is not in build/htmx, where .ci/run installs it")
    store_port, port = free_port(), free_port()
    programs.redis(port=store_port)
    link = new_link(f"http://127.0.0.1:{store_port}/")
    topic = new_server(f"redis://127.0.0.1:{store_port}").topic("news")
    stream = f"http://127.0.0.1:{port}/?topic=news&since={topic.position()}"
    origin = f"http://127.0.0.1:{on_werkzeug(site_of(page.replace('STREAM', stream))).port}"

    def start():
        store = link.url.replace("http", "redis").rstrip("/")
        server = simpleio.Server(store, authenticate=lambda request: "alice", cors_origins=[origin], hold=1)
        server.may_subscribe(lambda user, topic: True)
        return stack.enter_context(simpleio.serve(server, port=port))

    def publish_while_away(text):
        """Waits until the browser has tried again, in vain."""
        ends = tab.js("ends")
        topic.publish(f"<li>{text}</li>")
        eventually(lambda: tab.js("ends") >= ends + 2, 30)

    running = start()
    topic.publish("<li>a</li>")
    tab = new_tab(origin)
    assert shows(tab, "a")

    running.close()
    publish_while_away("b")
    assert tab.texts("li") == ["a"]
    start()
    assert shows(tab, "ab")

    link.refuse()
    publish_while_away("c")
    assert tab.texts("li") == ["a", "b"]
    link.restore()
    topic.publish("<li>d</li>")
    assert shows(tab, "abcd")
