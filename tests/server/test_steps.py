"""A kind of request that no driver has heard of, made of steps alone."""

import asyncio
import contextlib
import dataclasses
import io

import pytest
from support import PATIENCE

from simpleio._foreign.web_servers import MAX_HELD_KEY
from simpleio.server.http import asgi, wsgi
from simpleio.server.http.gateway import Gateway
from simpleio.server.steps import Ask, Listen, Transact, UseStore, WaitForNews, Woke, Write


class TwoRecords(Gateway):
    def steps(self, runtime, incoming):
        runtime.serve()
        yield Write((yield Ask(self.authenticate, (b"hello",))))
        assert (yield Listen("a name", ("ann", "bob"), PATIENCE))
        for key in ("other", "bob", "ann"):
            yield UseStore(lambda key=key: runtime.owner.send(key))
            if (yield WaitForNews(0.05 if key == "other" else PATIENCE)) is Woke.NEWS:
                yield Write((yield Transact(key, lambda box: box.transaction.key.encode())))


def under_wsgi(gateway):
    site = wsgi.WsgiSite({"REQUEST_METHOD": "GET", MAX_HELD_KEY: 1}, None, io.BytesIO().read, streams=True)
    with contextlib.closing(wsgi.respond(gateway, site)[2]) as parts:
        return list(parts)


def under_asgi(gateway):
    async def main():
        site = asgi.AsgiSite({"headers": [], "method": "GET", "query_string": b""}, asyncio.Queue().get)
        return [part async for part in (await asgi.Application(gateway).respond(site))[2]]

    return asyncio.run(main())


async def shout(text):
    return text.upper()


@pytest.mark.parametrize(
    ("drive", "hook"), [(under_wsgi, bytes.upper), (under_asgi, bytes.upper), (under_asgi, shout)]
)
def test_it_asks_a_hook_and_hears_of_each_of_its_keys_and_no_other(new_server, drive, hook):
    server = new_server(authenticate=hook)
    parts = {field.name: getattr(server._gateway, field.name) for field in dataclasses.fields(Gateway)}
    assert drive(TwoRecords(**parts)) == [b"HELLO", b"bob", b"ann"]
    assert server.stats()["held"] == 0
