"""FaultyLink does what it says."""

import pytest
import requests
from support import PATIENCE


def test_refuse_stall_restore_and_cut(scripted, new_link):
    scripted.script = lambda request: request.raw(200, b"x" * 1000)
    link = new_link(scripted.url)
    link.refuse()
    with pytest.raises(requests.ConnectionError):
        requests.get(link.url, timeout=PATIENCE)
    link.restore()
    link.stall()
    with pytest.raises(requests.ReadTimeout):
        requests.get(link.url + "?stalled", timeout=(PATIENCE, 0.1))
    assert not scripted.requests
    link.restore()
    assert len(requests.get(link.url, timeout=PATIENCE).content) == 1000
    link.cut_after = (600, 900)
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        requests.get(link.url, timeout=PATIENCE)


def test_late_copies_are_whole_old_requests(scripted, new_link):
    scripted.script = lambda request: request.reply()
    link = new_link(scripted.url, late_copies=1, seed=1)
    for n in range(10):
        requests.post(link.url, json={"n": n}, timeout=PATIENCE)
    numbers = [request.json["n"] for request in scripted.requests.wait(17)]
    assert link.copies == 7 and set(numbers) == set(range(10)) and numbers != sorted(numbers)
