"""On a full disk, adding is refused first and draining always works."""

import contextlib
import errno
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from support import PATIENCE, Seen, free_port

import simpleio

SIZE = 12 << 20


class Disk:
    """A tmpfs. Where none may be mounted it is a plain folder, whose free space is reported as a tmpfs's."""

    def __init__(self, folder, real):
        self.folder = folder
        self.real = real

    def usage(self, path):
        used = sum(map(self._size, self.folder.iterdir()))
        return SimpleNamespace(total=SIZE, used=used, free=max(SIZE - used, 0))

    def _size(self, file):
        with contextlib.suppress(FileNotFoundError):
            return file.stat().st_size
        return 0

    def fill(self):
        """As another program would."""
        with open(self.folder / "other", "ab", buffering=0) as file:
            try:
                while shutil.disk_usage(self.folder).free:
                    file.write(bytes(4096))
            except OSError as error:
                assert error.errno == errno.ENOSPC


def mount(folder):
    if not (shutil.which("mount") and os.getuid() == 0):
        return False
    command = ["mount", "-t", "tmpfs", "-o", f"size={SIZE}", "tmpfs", folder]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture(params=["mounted if allowed", "reported"])
def disk(request, stack, tmp_path, monkeypatch):
    folder = tmp_path / "disk"
    folder.mkdir()
    disk = Disk(folder, request.param != "reported" and mount(folder))
    if disk.real:
        stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
    else:
        monkeypatch.setattr(shutil, "disk_usage", disk.usage)
    return disk


@pytest.fixture(params=[(900, 100), (100_000, 1)], ids=["small", "large"])
def batch(request):
    size, count = request.param
    return ["x" * size] * count


def send_until_refused(send):
    deliveries = []
    with pytest.raises(simpleio.StoreError, match="full"):
        for _ in range(200):
            deliveries += send()
    assert deliveries
    return deliveries


@pytest.mark.parametrize("crowded", [False, True], ids=["alone", "filled by another"])
def test_a_store_drains_and_then_accepts_again(disk, batch, crowded, stack, new_server, new_client):
    running = stack.enter_context(simpleio.serve(new_server(f"sqlite:///{disk.folder}/store.db")))
    server, got = running.server, Seen()
    deliveries = send_until_refused(lambda: server.send_many("c", batch))
    if crowded:
        disk.fill()
    client = new_client(running.url, client_id="c")
    client.on()(got.body)
    client.connect()
    assert not any(delivery.exception(PATIENCE) for delivery in deliveries)
    server.send("c", "after").result(PATIENCE)
    assert got == [batch[0]] * len(deliveries) + ["after"]


@pytest.mark.parametrize("crowded", [False, True], ids=["alone", "filled by another"])
def test_an_outbox_drains_and_then_accepts_again(disk, batch, crowded, stack, new_server, new_client):
    port, server, got = free_port(), new_server(), Seen()
    client = new_client(f"http://127.0.0.1:{port}/", outbox=disk.folder / "outbox.db")
    deliveries = send_until_refused(lambda: client.send_many(batch))
    if crowded:
        disk.fill()
    server.on()(got.body)
    stack.enter_context(simpleio.serve(server, port=port))
    client.connect()
    assert not any(delivery.exception(PATIENCE) for delivery in deliveries)
    client.close()
    with new_client(f"http://127.0.0.1:{port}/", outbox=disk.folder / "outbox.db") as client:
        assert not client.stats()["pending"]
        client.send("after").result(PATIENCE)
    assert got == [batch[0]] * len(deliveries) + ["after"]


@pytest.mark.parametrize("megabytes", [5, 7])
def test_a_send_too_large_for_the_disk_leaves_a_store_that_reopens_when_full(
    disk, megabytes, stack, new_server, new_client
):
    url = f"sqlite:///{disk.folder}/store.db"
    server = new_server(url)
    server.send("c", "before")
    with pytest.raises(simpleio.StoreError, match="full"):
        for _ in range(2):
            server.send_many("other", ["x" * 100_000] * 10 * megabytes)
    server.close()
    disk.fill()
    running = stack.enter_context(simpleio.serve(new_server(url)))
    assert new_client(running.url, client_id="c").connect().receive(PATIENCE).body == "before"
