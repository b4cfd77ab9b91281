"""The rows that the manual shows. Each is a title, a suite, and the measure's name in that suite."""

_COST, _MOST = "500 users, a message {}: the worker, {}", "5,000 users, the most with a p99 under 100 ms: {}"
_DURABLE = "SQLite", "Redis", "PostgreSQL"

HEADLINE = [
    ("A burst up", "peers", "Up, send"),
    ("A burst down", "peers", "Down, send"),
    ("A request and its reply", "peers", "Request and reply, on uvicorn"),
    ("500 users: processor for a message up", "users", _COST.format("up", "memory")),
    ("500 users: processor for a message down", "users", _COST.format("down", "memory")),
    ("500 users: up, on PostgreSQL", "users", _COST.format("up", "PostgreSQL")),
    ("A topic reaches 5,000, on PostgreSQL", "topics", "PostgreSQL: a publish reaches 5,000 subscribers"),
    ("Jobs, 16 at a time, on Redis", "jobs", "Redis: a backlog, concurrency=16"),
    ("Parsing Server-Sent Events", "wrangler", "Parsing, three fields"),
]

DETAILS = [
    (
        "500 users: up, plain handler and login",
        "users",
        _COST.format("up", "memory, plain handler and login"),
    ),
    *[(f"500 users: up, on {store}", "users", _COST.format("up", store)) for store in _DURABLE[:2]],
    *[(f"500 users: down, on {store}", "users", _COST.format("down", store)) for store in _DURABLE],
    *[
        (f"500 users: {way}, in {store} itself", "users", f"500 users, a message {way}: {store} itself")
        for store in _DURABLE[1:]
        for way in ("up", "down")
    ],
    ("5,000 users: most with a p99 of 100 ms", "users", _MOST.format("memory")),
    *[(f"5,000 users: most, on {store}", "users", _MOST.format(store)) for store in _DURABLE],
    ("5,000 users: p99 at twice the most", "users", "5,000 users, the p99 after 3 s at twice that: memory"),
    ("send_many down", "peers", "Down, send_many"),
    *[(f"send_many down, on {store}", "durable", f"{store}: send_many, down") for store in _DURABLE],
    ("A loop of send, on PostgreSQL", "durable", "PostgreSQL: a loop of send"),
    ("A loop of send, with an outbox", "durable", "Outbox: a loop of send"),
    ("A request and its reply, on PostgreSQL", "durable", "PostgreSQL: request and reply"),
    ("One message down", "peers", "One message down"),
    ("1 MB bodies up", "peers", "1 MB bodies, up"),
    ("A burst up, from JavaScript", "ways", "JavaScript client: up"),
    ("A burst up, on gevent", "ways", "gevent worker: up"),
    ("A burst up, tracing 1%", "ways", "Tracing 1%: up"),
    ("A burst up, over TLS and 50 ms away", "ways", "TLS and 50 ms away: up"),
    ("A burst to one subscriber", "topics", "A burst to one subscriber, publish"),
    ("Memory for each subscriber", "topics", "Memory for each subscriber"),
    ("20 keyed values a second to 1,000", "topics", "PostgreSQL: 20 keyed values a second to 1,000"),
    ("Jobs, one at a time, on Redis", "jobs", "Redis: a backlog, concurrency=1"),
    ("A job from submit to result, on Redis", "jobs", "Redis: from submit to result"),
    ("The same, with 200 idle workers", "jobs", "Redis: from submit to result, 200 idle workers"),
    ("Jobs, 200 busy workers, on Redis", "jobs", "Redis: a backlog, 200 busy workers"),
]
