"""Reads the URL of a Redis store. It may hold a password, so no error repeats it."""

from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from .connections import is_valid

Address = tuple[str, int]

_FORMS = {
    "": "redis://[user:password@]host[:port][/number]",
    "sentinel": "redis+sentinel://[user:password@]host[:port][,host[:port]...]/name[/number]",
    "cluster": "redis+cluster://[user:password@]host[:port][,host[:port]...]",
}


@dataclass
class Location:
    """Where the store is, and how to log in to it."""

    name: str  # for people: it holds no secret
    topology: str  # "sentinel", "cluster", or empty for a single Redis
    scheme: str  # of each node: "redis" or "rediss"
    login: str = field(repr=False)  # with its "@", or empty
    options: dict[str, str] = field(repr=False)  # redis-py's
    sentinel_login: dict[str, str] = field(default_factory=dict, repr=False)
    seeds: list[Address] = field(default_factory=list)
    service: str = ""  # the name under which the sentinels know the primary
    database: str = ""
    allow_eviction: bool = False

    def url_of(self, address: Address) -> str:
        """The URL by which redis-py reaches one node."""
        host, port = address
        host = f"[{host}]" if ":" in host else host
        return f"{self.scheme}://{self.login}{host}:{port}/{self.database}?{urlencode(self.options)}"


def parse(url: str) -> Location:
    """Raises a ValueError that shows how to write this kind of URL."""
    scheme, _, rest = url.partition("://")
    scheme, _, topology = scheme.partition("+")
    try:
        location = _read(scheme, topology, rest)
        if is_valid(location.url_of(location.seeds[0])):
            return location
    except ValueError:
        pass  # and not chained, since it may quote the password
    ours = "eviction=allow"
    if topology == "sentinel":
        ours += ", sentinel_username, sentinel_password"
    raise ValueError(
        f"write {_FORMS[topology]}, with only {ours} and redis-py's options after it; "
        "percent-encode any of / ? # @ in a password"
    )


def _read(scheme: str, topology: str, rest: str) -> Location:
    rest, _, query = rest.partition("?")
    authority, slash, path = rest.partition("/")
    login, at, hosts = authority.rpartition("@")
    if "#" in rest or "@" in path or (not at and "@" in query.partition("=")[0]):
        raise ValueError("a part of the password would be taken for the address")
    if "password=" in hosts + path:
        raise ValueError("the options do not start with a question mark")
    name = f"{scheme}+{topology}" if topology else scheme
    location = Location(
        f"{name}://{hosts}{slash}{path}", topology, scheme, login + at, dict(parse_qsl(query))
    )
    if location.options.get("eviction") == "allow":
        location.allow_eviction = True
        del location.options["eviction"]
    if location.options.get("ssl_cert_reqs") == "none":  # redis-py 6.0 would still ask for the name check
        location.options["ssl_check_hostname"] = "false"
    location.database = path.strip("/")
    if topology == "sentinel":
        service, _, location.database = location.database.partition("/")
        if not service:
            raise ValueError("the primary has no name")
        location.service = unquote(service)
        for option in ("username", "password"):
            if value := location.options.pop(f"sentinel_{option}", ""):
                location.sentinel_login[option] = value
    if location.database and not location.database.isdecimal():  # redis-py would take database 0
        raise ValueError("the database is not a number")
    if topology == "cluster" and int(location.options.pop("db", location.database or 0)) != 0:
        raise ValueError("a cluster has only database 0")
    if not topology and "," in hosts:
        raise ValueError("a single Redis has one address")
    location.seeds = [_address(host, topology) for host in hosts.split(",")]
    return location


def _address(text: str, topology: str) -> Address:
    parts = urlsplit(f"//{text}")
    if topology and not parts.hostname:
        raise ValueError("a host is missing")
    return parts.hostname or "localhost", parts.port or (26379 if topology == "sentinel" else 6379)
