"""The browser module and the rules for other origins, through every driver and view."""

import flask
import pytest
import requests
from programs import Programs
from raw_streams import is_stream, open_stream
from support import PATIENCE, free_port

import simpleio

LISTED, OTHER = "https://app.example", "https://other.example"
LOGIN = {"Authorization": "Bearer secret", "Prefer": "wait=0"}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type",
}

SITE = f"""
import django.conf, django.core.asgi, django.core.wsgi, django.urls, flask, simpleio

def new(store="memory://", **options):
    return simpleio.Server(store, authenticate=simpleio.server.bearer_tokens(dict(secret="alice")), **options)

listed = dict(cors_origins=["{LISTED}"])
servers = dict(listed=new(**listed), unset=new(), down=new("redis://127.0.0.1:DEAD/0", **listed))
django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="key")
in_flask, urlpatterns = flask.Flask("site"), []
for name, server in servers.items():
    in_flask.add_url_rule("/flask/" + name, name, simpleio.flask.view(server, stream=True))
    urlpatterns += [
        django.urls.path("django/" + name, simpleio.django.view(server, stream=True)),
        django.urls.path("async_django/" + name, simpleio.django.async_view(server, stream=True)),
    ]
in_django, in_async_django = django.core.wsgi.get_wsgi_application(), django.core.asgi.get_asgi_application()

def wsgi(environ, start_response):
    _, way, name = environ["PATH_INFO"].split("/")
    return dict(wsgi=servers[name], flask=in_flask, django=in_django)[way](environ, start_response)

async def asgi(scope, receive, send):
    _, way, name = scope["path"].split("/")
    await dict(asgi=servers[name].asgi, async_django=in_async_django)[way](scope, receive, send)
"""


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    programs = Programs(tmp_path_factory.mktemp("cors"))
    try:
        programs.write("cors_site.py", SITE.replace("DEAD", str(free_port())))
        yield programs.waitress("cors_site:wsgi", "--threads=16").url, programs.uvicorn("cors_site:asgi").url
    finally:
        programs.close()


@pytest.fixture(params=["wsgi", "flask", "django", "asgi", "async_django"])
def site(request, hosts):
    return f"{hosts[1] if request.param.startswith('as') else hosts[0]}{request.param}/"


def ask(method, url, *headers):
    """A poll, in the protocol that goes with the method."""
    extra = {"POST": {"json": {"client": "c"}}, "GET": {} if "?" in url else {"params": {"client": 1}}}
    merged = {name: value for each in headers for name, value in each.items()}
    return requests.request(method, url, headers=merged, timeout=PATIENCE, **extra.get(method, {}))


def allows(response):
    headers = response.headers
    assert "Origin" in headers["Vary"]
    if "Access-Control-Allow-Origin" not in headers:
        return None
    assert headers["Access-Control-Allow-Credentials"] == "true"
    assert headers["Access-Control-Expose-Headers"] == "Retry-After"
    return headers["Access-Control-Allow-Origin"]


def fetched(site, mode="cors"):
    return {"Sec-Fetch-Site": site, "Sec-Fetch-Mode": mode}


def test_the_module_needs_no_login_and_no_store(site):
    url, origin = site + "down?simpleio.js", {"Origin": LISTED}
    response = ask("GET", url, origin)
    assert "class Client " in response.text
    assert response.headers["Content-Type"].startswith("text/javascript") and allows(response) == LISTED
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    etag = response.headers["ETag"]
    for known in (etag, f'"old", W/{etag}'):
        again = ask("GET", url, origin, {"If-None-Match": known})
        assert (again.status_code, again.content, allows(again)) == (304, b"", LISTED)
    assert ask("GET", url + "&v=2", {"If-None-Match": '"old"'}).content == response.content
    assert ask("HEAD", url).headers["ETag"] == etag
    assert allows(ask("GET", url, {"Origin": OTHER})) is None


def test_a_listed_origin_reads_answers_refusals_and_streams(site):
    origin = {"Origin": LISTED, **fetched("cross-site")}
    preflight = ask("OPTIONS", site + "down", origin, PREFLIGHT)
    assert (preflight.status_code, allows(preflight)) == (204, LISTED)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization, content-type"
    assert preflight.headers["Access-Control-Max-Age"] == "7200"
    for method, name, login, status in [
        ("POST", "listed", LOGIN, 200),
        ("GET", "listed", LOGIN, 200),
        ("POST", "listed", {}, 401),
        ("POST", "down", LOGIN, 503),
    ]:
        response = ask(method, site + name, origin, login)
        assert (response.status_code, allows(response)) == (status, LISTED)

    def from_the_page(request):
        request.headers.update(origin, Authorization=LOGIN["Authorization"])
        return request

    with open_stream(site + "listed", auth=from_the_page) as stream:
        assert is_stream(stream) and allows(stream) == LISTED


def test_no_other_origin_gets_in(site):
    for origin in (OTHER, "null", LISTED + ".other.example", LISTED + ":8443", "http://app.example"):
        for method, headers in [
            ("OPTIONS", PREFLIGHT),
            ("GET", {}),
            ("GET", fetched("cross-site")),
            ("POST", fetched("same-site")),
        ]:
            response = ask(method, site + "listed", {"Origin": origin}, headers, LOGIN)
            assert (response.status_code, allows(response)) == (403, None)
            assert "cors_origins" in response.json()["error"]


@pytest.mark.parametrize("name", ["listed", "unset"])
def test_an_image_or_a_link_cannot_poll_but_our_own_page_can_whatever_the_host(site, name):
    for mode in ("no-cors", "navigate"):
        assert ask("GET", site + name, fetched("cross-site", mode), LOGIN).status_code == 403
    for says in ({}, fetched("same-origin")):
        assert ask("POST", site + name, {"Origin": "http://public.example"}, says, LOGIN).status_code == 200
        assert ask("GET", site + name, says, LOGIN).status_code == 200


def test_without_the_option_cors_is_left_to_the_site(site):
    origin = {"Origin": OTHER, **fetched("cross-site")}
    responses = [ask(method, site + "unset", origin, LOGIN) for method in ("GET", "POST")]
    assert [response.status_code for response in responses] == [200, 200]
    for response in [*responses, ask("OPTIONS", site + "unset", origin, PREFLIGHT)]:
        assert not [name for name in response.headers if name.lower().startswith("access-control")]


def test_flask_still_answers_preflights_for_the_sites_own_hooks(new_server):
    app = flask.Flask("site")
    app.add_url_rule("/", view_func=simpleio.flask.view(new_server()))
    assert app.test_client().options("/", headers={"Origin": OTHER, **PREFLIGHT}).status_code == 200


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("HTTPS://App.Example:443/", LISTED),
        ("http://localhost:80", "http://localhost"),
        ("http://localhost:443", "http://localhost:443"),
        ("http://[::1]:5173/", "http://[::1]:5173"),
        ("capacitor://localhost", "capacitor://localhost"),
    ],
)
def test_origins_as_people_type_them(serve, typed, sent):
    assert allows(ask("OPTIONS", serve(cors_origins=[typed]).url, {"Origin": sent}, PREFLIGHT)) == sent


@pytest.mark.parametrize(
    ("origins", "why"),
    [
        (LISTED, "must be a list"),
        (True, "must be a list"),
        ([None], "must be a string"),
        (["*"], "exactly"),
        (["https://*.example"], "exactly"),
        (["null"], "sandboxed"),
        (["app.example"], "a scheme and a host"),
        (["localhost:3000"], "a scheme and a host"),
        (["https://app.example/chat"], "no path"),
        (["https://alice@app.example"], "no path, query or user"),
        (["https://app.example:port"], "Port"),
        (["https://bücher.example"], "xn--"),
    ],
)
def test_what_is_not_an_origin_is_refused_with_the_reason(new_server, origins, why):
    with pytest.raises((TypeError, ValueError), match=f"cors_origins.*{why}"):
        new_server(cors_origins=origins)
