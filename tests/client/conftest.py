import pytest
from support import Seen


@pytest.fixture
def got(server):
    """The body of each message that the server handles."""
    got = Seen()
    server.on()(got.body)
    return got


@pytest.fixture
def run(running, new_client, tmp_path):
    """Each call is another run of a program that has an outbox."""
    return lambda name="outbox.db", **options: new_client(running.url, outbox=tmp_path / name, **options)
