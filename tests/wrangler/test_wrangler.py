"""The wrangler, from raw sockets and from the client's end."""

import contextlib
import io
import multiprocessing
import os
import re
import resource
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from programs import need
from support import PATIENCE, Seen, eventually, free_port, our_threads, watch

import simpleio
from simpleio.wrangler import (
    ClientWrangler,
    SSEParser,
    SSEvent,
    app_connect,
    fire_and_forget,
    one_shot_command,
)

SHOT = b"event: oneShotCommand\ndata: %s\n\n"
APP = b"event: appConnect\n\n"


class Shop:
    """A wrangler with a server for each envelope."""

    def __init__(self, stack, **options):
        self.stack, self.wrangler = stack, stack.enter_context(ClientWrangler(**options))
        self.fired, self.held, self.apps = Seen(), Seen(), Seen()
        self.gone = watch(self.wrangler, "disconnect")
        signals = self.wrangler.signals
        signals.fire_and_forget.connect(lambda _, lines: self.fired.add(lines))
        signals.one_shot_command.connect(self.command)
        signals.app_connect.connect(self.app)
        self.address = self.wrangler.listen(("127.0.0.1", 0)).address

    def command(self, _, lines, send_success, send_error):
        if lines == "hold":
            self.held.add(send_success)
        elif lines == "error":
            send_error("no")
        elif lines in ("raise", "reject"):
            raise KeyError("secret") if lines == "raise" else simpleio.Reject("not today")
        else:
            send_success(lines.upper())

    def app(self, _, lines, sse, drop_connection):
        sse.signals.event.connect(lambda sse, event: sse.send_event(event.data.upper(), event.type))
        sse.send_event(lines, "welcome")
        self.apps.add((sse, drop_connection))

    def raw(self, data=b""):
        raw = self.stack.enter_context(socket.create_connection(self.address, PATIENCE))
        raw.sendall(data)
        return raw

    def carries_on(self, gone):
        """So many clients have gone, each once, and the next is served."""
        self.gone.wait(gone)
        assert one_shot_command(self.address, "ok") == "OK"
        assert len(set(self.gone.wait(gone + 1))) == len(self.gone) == gone + 1


def read_all(raw):
    with raw, raw.makefile("rb") as file:
        return [(event.type, event.data) for event in SSEParser().feed(file.read())]


@pytest.fixture
def new_shop(stack):
    return lambda **options: Shop(stack, **options)


@pytest.fixture
def shop(new_shop):
    return new_shop()


@pytest.fixture
def patient(monkeypatch):
    """Each end gives the other a second, to take a fired event or to finish sending. A stall is longer."""
    monkeypatch.setattr("simpleio.wrangler.calls.FORGET_AFTER_S", PATIENCE)
    monkeypatch.setattr("simpleio.wrangler.connection.LINGER_S", PATIENCE)


@pytest.fixture(params=["in process", "IPv4", "IPv6", "Unix"])
def target(request, shop, tmp_path, monkeypatch):
    if request.param == "Unix":
        monkeypatch.chdir(tmp_path)
        return shop.wrangler.listen(Path("w.sock")).address
    if request.param == "IPv6":
        try:
            return shop.wrangler.listen(("::1", 0)).address
        except OSError:
            pytest.xfail("this machine has no IPv6 loopback")
    return shop.address if request.param == "IPv4" else shop.wrangler


@pytest.mark.parametrize("half_close", [False, True])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_each_envelope_typed_by_hand(shop, end, half_close):
    def say(text):
        raw = shop.raw(text.replace(b"\n", end))
        if half_close:
            raw.shutdown(socket.SHUT_WR)
        return raw

    assert read_all(say(b"event:fireAndForget\ndata: a\ndata: b\n\n")) == [] and shop.fired == ["a\nb"]
    assert read_all(say(SHOT % b"hi")) == [("replySuccess", "HI")]
    late = say(SHOT % b"hold")
    shop.held.wait(1)[0]("later")
    assert read_all(late) == [("replySuccess", "later")]
    app = say(APP + b"data: same read\n\n")
    if not half_close:
        eventually(lambda: b"SAME" in app.recv(999, socket.MSG_PEEK))
        shop.apps.wait(1)[0][1]()
    assert read_all(app) == [("welcome", ""), ("message", "SAME READ")]
    shop.carries_on(4)


def test_the_clients_end(shop, target, patient):
    for n in range(20):
        fire_and_forget(target, str(n))
    assert shop.fired.wait(20) == [str(n) for n in range(20)]
    assert one_shot_command(target, "é\r\n\nevent: x\u2028") == "É\n\nEVENT: X\u2028"
    for lines, text in [("error", "no"), ("raise", "the handler failed"), ("reject", "not today")]:
        with pytest.raises(simpleio.RemoteError, match=f"^{text}$"):
            one_shot_command(target, lines)
    with pytest.raises(TimeoutError):
        one_shot_command(target, "hold", timeout=0.05)
    shop.held.wait(1)[0]()
    with app_connect(target, "me") as sse:
        sse.send_event("hi", "chat")
        assert [sse.receive(PATIENCE), next(iter(sse))] == [SSEvent("welcome", "me"), SSEvent("chat", "HI")]
        with pytest.raises(TimeoutError):
            sse.receive(0.01)
        heard = watch(sse, "event")
        shop.apps.wait(1)[0][0].send_event("pushed", id="7")
        assert heard.wait(1) == [SSEvent("message", "pushed", "7")]
    with pytest.raises(simpleio.Closed):
        sse.send_event("late")
    shop.carries_on(26)


def test_two_servers_share_one_wrangler(stack):
    wrangler, problems = stack.enter_context(ClientWrangler()), []
    for name in "ab":
        wrangler.signals.one_shot_command.connect(
            lambda _, lines, send_success, send_error, name=name: (
                name in lines and send_success(f"from {name}", problems.append)
            )
        )
    assert [one_shot_command(wrangler, lines) for lines in ("b", "a", "ab")] == ["from b", "from a", "from a"]
    eventually(lambda: len(problems) == 4)
    assert sorted(map(str, problems)) == ["None", "None", "None", "already answered"]


def test_a_server_that_reads_with_receive_from_another_thread(stack):
    wrangler, streams = stack.enter_context(ClientWrangler()), Seen()
    wrangler.signals.app_connect.connect(lambda _, lines, sse, drop_connection: streams.add(sse))
    with app_connect(wrangler, "") as sse:
        for n in range(100):
            sse.send_event(str(n))
        [far] = streams.wait(1)
        assert [far.receive(PATIENCE).data for _ in range(100)] == [str(n) for n in range(100)]
        far.send_event("bye")
        far.close()
        assert [event.data for event in sse] == ["bye"]


def test_a_duplex_file(shop):
    (up_out, up_in), (down_out, down_in) = os.pipe(), os.pipe()
    shop.wrangler.new_client(io.BufferedRWPair(io.FileIO(up_out), io.FileIO(down_in, "w")))
    with open(up_in, "wb", 0) as up, open(down_out, "rb") as down:
        up.write(SHOT % b"file")
        assert down.read() == b"event: replySuccess\ndata: FILE\n\n"
    shop.carries_on(1)
    with pytest.raises(TypeError, match="binary"):
        shop.wrangler.new_client(io.StringIO())


def test_the_example_in_the_docs(shop):
    need("nc")
    page = (Path(__file__).parents[2] / "docs" / "wrangler.rst").read_text()
    command, *output = re.search(r"\$ (printf .*)\n +(.*)\n +(.*)\n", page).groups()
    run = subprocess.run(
        command.replace("7000", str(shop.address[1])), shell=True, capture_output=True, timeout=20
    )
    assert run.stdout.decode().split("\n") == [*output, "", ""]


def test_nobody_subscribes_or_an_app_receiver_raises(stack, patient):
    wrangler = stack.enter_context(ClientWrangler())
    for call in (fire_and_forget, one_shot_command):
        with pytest.raises(simpleio.RemoteError, match="nobody subscribes"):
            call(wrangler, "x")
    for why in ("nobody subscribes to appConnect", "the handler failed"):
        with app_connect(wrangler, "") as sse:
            assert list(sse) == [SSEvent("replyError", why)]
        wrangler.signals.app_connect.connect(lambda *_, **__: 1 / 0)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "within 0.3 s"),
        (b"event: fireAndForget\ndata: x\n", "within 0.3 s"),
        (b"data: x\n\n", "unknown first event 'message'"),
        (b"x" * 3_000_000, "larger than 1000"),
        (b"event: fireAndForget\n" + b"data: x\n" * 501 + b"\n", "larger than 1000"),
        (SHOT % b"hold", "reply_timeout"),
        (APP + b"data: " + b"x" * 1001 + b"\n\n", "larger than 1000"),
    ],
    ids=["silent", "late", "unknown", "endless line", "oversized", "unanswered", "oversized later"],
)
def test_a_clear_end(new_shop, patient, data, why):
    brief = {"within 0.3 s": {"first_event_timeout": 0.3}, "reply_timeout": {"reply_timeout": 0.3}}
    shop = new_shop(max_event_size=1000, **brief.get(why, {}))
    type, text = read_all(shop.raw(data))[-1]
    assert type == "replyError" and why in text and not shop.fired
    shop.wrangler._first_event_timeout = shop.wrangler._reply_timeout = PATIENCE  # for the next client
    shop.carries_on(1)


def test_an_unfinished_event_is_never_run(shop):
    raw = shop.raw(b"event: fireAndForget\ndata: x\n")
    raw.shutdown(socket.SHUT_WR)
    assert "unfinished" in read_all(raw)[0][1] and not shop.fired


def test_a_receiver_that_blocks_past_the_reply_timeout(stack):
    wrangler, finish = stack.enter_context(ClientWrangler(reply_timeout=0.05)), threading.Event()
    wrangler.signals.one_shot_command.connect(lambda *_, **__: finish.wait(PATIENCE))
    with pytest.raises(simpleio.RemoteError, match="reply_timeout"):
        one_shot_command(wrangler, "", timeout=5)
    finish.set()


@pytest.mark.parametrize("piece", [1, 999])
def test_a_stream_that_opens_like_http(shop, patient, piece):
    near, far = socket.socketpair()
    shop.wrangler.new_client(far)
    data = b"POST /a:b HTTP/1.1\r\nHost: x\r\n\r\nevent: fireAndForget\ndata: x\n\n"
    for n in range(0, len(data), piece):
        near.sendall(data[n : n + piece])
    assert read_all(near) == []
    shop.carries_on(1)
    assert not shop.fired


def test_more_than_max_clients(new_shop):
    shop = new_shop(max_clients=2)
    first, _ = shop.raw(APP), shop.raw(APP)
    shop.apps.wait(2)
    with pytest.raises(simpleio.RemoteError, match="max_clients=2"):
        one_shot_command(shop.address, "x")
    first.close()
    shop.carries_on(2)


def test_a_peer_that_never_reads(new_shop):
    shop = new_shop(write_timeout=0.2)
    shop.raw(APP)
    [(sse, _)] = shop.apps.wait(1)
    with pytest.raises(simpleio.Closed, match="not reading"):
        for _ in range(100):
            sse.send_event("x" * 1_000_000)
    shop.carries_on(1)


def test_a_peer_that_vanishes_mid_reply(shop):
    raw, problems = shop.raw(SHOT % b"hold"), Seen()
    threading.Thread(target=shop.held.wait(1)[0], args=["x" * 30_000_000, problems.add]).start()
    raw.recv(1)
    raw.close()
    assert "the write failed" in problems.wait(1)[0]
    shop.carries_on(1)


@pytest.mark.parametrize(("unread", "size"), [(10_000, 1_000_000), (20_000_000, 20_000_000)])
def test_a_large_reply_to_a_client_with_unread_input(shop, patient, unread, size):
    raw = shop.raw(SHOT % b"hold")
    threading.Thread(target=shop.held.wait(1)[0], args=["x" * size]).start()
    raw.sendall(b":" * unread)
    assert read_all(raw) == [("replySuccess", "x" * size)]
    shop.carries_on(1)


def test_addresses(shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("w.sock")
    with shop.wrangler.listen("w.sock"):
        assert stat.S_IMODE(os.stat("w.sock").st_mode) == 0o600
        with pytest.raises(OSError, match="another program"):
            ClientWrangler().listen("w.sock")
        assert one_shot_command("w.sock", "a") == "A"
    assert not os.path.exists("w.sock")
    with pytest.raises(simpleio.TransportError, match=r"cannot connect to w\.sock"):
        one_shot_command("w.sock", "a")
    Path("notes").write_text("keep")
    with pytest.raises(FileExistsError):
        shop.wrangler.listen("notes")
    for host in ("", "0.0.0.0", "::"):
        with pytest.raises(ValueError, match="public=True"):
            shop.wrangler.listen((host, 0))


def test_close_with_idle_clients(new_shop):
    before = our_threads()
    shop = new_shop(first_event_timeout=3 * PATIENCE)
    silent, app, waiting = shop.raw(), shop.raw(APP), shop.raw(SHOT % b"hold")
    shop.apps.wait(1), shop.held.wait(1)
    shop.wrangler.close()
    eventually(lambda: our_threads() <= before, PATIENCE / 2)
    assert read_all(silent) == read_all(waiting) == [("replyError", "the wrangler is closing")]
    assert read_all(app) == [("welcome", "")] and len(shop.gone) == 3


def test_a_stream_that_opens_like_http_while_a_write_is_stuck():
    wrangler, problems = ClientWrangler(write_timeout=0.3), Seen()
    gone, (near, far) = watch(wrangler, "disconnect"), socket.socketpair()
    with near:
        sse, sent = wrangler.new_client(far), threading.Event()
        abort = sse._abort
        sse._abort = lambda: sent.wait(PATIENCE) and abort()  # the write stays stuck until the request is in
        send_too_much(sse, problems)
        near.recv(1)
        near.sendall(b"GET / HTTP/1.1\r\n")
        sent.set()
        assert "not reading" in problems.wait(1)[0] and gone.wait(1)
    wrangler.close()


def send_too_much(sse, problems):
    def send():
        try:
            sse.send_event("x" * 10_000_000)
        except simpleio.Closed as error:
            problems.add(str(error))

    threading.Thread(target=send, daemon=True).start()


def test_a_large_reply_times_out_while_another_thread_reads(new_shop):
    shop, problems, (near, far) = new_shop(write_timeout=0.5), Seen(), socket.socketpair()
    with near:
        near.sendall(SHOT % b"hold")
        sse = shop.wrangler.new_client(far)
        [send_success] = shop.held.wait(1)
        threading.Thread(target=list, args=[sse], daemon=True).start()
        threading.Thread(target=send_success, args=["x" * 10_000_000, problems.add], daemon=True).start()
        assert "not reading" in problems.wait(1)[0]
        shop.carries_on(1)


def test_a_refusal_while_one_thread_reads_and_another_is_stuck_writing(stack):
    wrangler, problems = stack.enter_context(ClientWrangler(write_timeout=0.3)), Seen()
    gone, (near, far) = watch(wrangler, "disconnect"), socket.socketpair()

    @wrangler.signals.app_connect.connect
    def app(_, lines, sse, drop_connection):
        threading.Thread(target=list, args=[sse], daemon=True).start()
        send_too_much(sse, problems)
        near.recv(1)
        raise simpleio.Reject("no")

    with near:
        near.sendall(APP)
        wrangler.new_client(far)
        assert "not reading" in problems.wait(1)[0] and gone.wait(1)


def open_app(stack, data, **options):
    """A client that has sent ``data``, and its stream, from which the server has taken nothing."""
    wrangler, streams = stack.enter_context(ClientWrangler(**options)), Seen()
    wrangler.signals.app_connect.connect(lambda _, lines, sse, drop_connection: streams.add(sse))
    raw = stack.enter_context(socket.create_connection(wrangler.listen(("127.0.0.1", 0)).address, PATIENCE))
    raw.sendall(APP + data)
    return wrangler, raw, streams.wait(1)[0]


def test_events_that_are_waiting_reach_a_late_receiver(stack):
    _, raw, sse = open_app(stack, b"")
    raw.sendall(b"data: a\n\ndata: b\n\n")
    assert sse.receive(PATIENCE).data == "a"
    time.sleep(0.1)  # a server that is slow to subscribe
    assert watch(sse, "event").wait(1) == [SSEvent("message", "b")]


def test_events_can_be_received_after_their_client_has_gone(stack):
    wrangler, raw, sse = open_app(stack, b"data: a\n\ndata: b\n\n")
    gone = watch(wrangler, "disconnect")
    raw.close()
    gone.wait(1)
    assert [event.data for event in sse] == ["a", "b"]


def test_a_slow_server_keeps_a_client_that_is_far_ahead(stack, monkeypatch):
    _, raw, sse = open_app(stack, b"", write_timeout=0.5)
    events = b"".join(b"data: %-50000d\n\n" % n for n in range(120))
    now = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(threading, "_time", lambda: now)  # `wait_for` counts the server's work, and no stall
        threading.Thread(target=raw.sendall, args=[events], daemon=True).start()
        for n in range(120):
            assert int(sse.receive(PATIENCE).data) == n
            time.sleep(0.01)  # the server's work
            now += 0.01


def test_a_client_whose_events_nobody_takes(stack, patient):
    _, raw, _ = open_app(stack, b"data: %s\n\n" % (b"x" * 50_000) * 120, write_timeout=0.1)
    assert read_all(raw) == [("replyError", "nobody is taking this stream's events")]


def test_a_file_whose_write_returns_nothing(shop):
    written, closed = [], threading.Event()

    def write(data):
        written.append(data)
        if len(written) > 9:
            raise OSError("enough")

    read = io.BytesIO(SHOT % b"file").read
    shop.wrangler.new_client(SimpleNamespace(read=read, write=write, flush=lambda: None, close=closed.set))
    assert closed.wait(PATIENCE) and b"".join(written) == b"event: replySuccess\ndata: FILE\n\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can shut a listening socket down")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_close_frees_an_address_that_a_forked_child_inherited(shop, stack):
    shop.address = shop.wrangler.listen(("127.0.0.1", free_port())).address  # nobody else takes it meanwhile
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    stack.callback(child.join)
    stack.callback(child.kill)
    shop.wrangler.close()
    shop.wrangler.listen(shop.address)
    shop.carries_on(0)


def test_a_fired_event_that_closes_the_wrangler_is_not_refused(shop):
    shop.wrangler.signals.fire_and_forget.connect(lambda wrangler, lines: wrangler.close())
    fire_and_forget(shop.address, "quit")
    assert shop.fired.wait(1) == ["quit"] and shop.gone.wait(1)


@pytest.mark.slow
def test_a_thousand_apps_at_once(shop):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192) if hard > 0 else 8192, hard))
    with contextlib.ExitStack() as stack:
        apps = [stack.enter_context(app_connect(shop.address, str(n))) for n in range(1000)]
        for n, sse in enumerate(apps):
            sse.send_event(f"x{n}")
        for n, sse in enumerate(apps):
            assert [sse.receive(PATIENCE).data for _ in "12"] == [str(n), f"X{n}"]
    shop.carries_on(1000)


@pytest.mark.slow
def test_twenty_thousand_commands_leave_nothing_behind(programs):
    """In a process of its own, where nothing that other tests have left can be counted or freed."""
    script = """
        import gc, psutil
        from support import eventually, our_threads
        from simpleio.wrangler import ClientWrangler, one_shot_command

        def echo(_, lines, send_success, send_error):
            send_success(lines)

        with ClientWrangler() as wrangler:
            wrangler.signals.one_shot_command.connect(echo)
            address, process = wrangler.listen(("127.0.0.1", 0)).address, psutil.Process()
            gc.collect()
            threads, descriptors, objects = our_threads(), process.num_fds(), len(gc.get_objects())
            memory = process.memory_info().rss
            for n in range(20_000):
                assert one_shot_command(address, str(n)) == str(n)
            eventually(lambda: our_threads() <= threads and process.num_fds() <= descriptors)
            gc.collect()
            print(process.memory_info().rss - memory, len(gc.get_objects()) - objects)
    """
    out, _ = programs.run(script, env={"PYTHONPATH": str(Path(__file__).parents[1])})
    more_memory, more_objects = map(int, out.split())
    assert more_memory < 5_000_000 and more_objects < 1000


def test_a_muted_signal_is_no_subscriber(shop):
    signals = shop.wrangler.signals
    with signals.fire_and_forget.muted(), signals.one_shot_command.muted(), signals.app_connect.muted():
        for envelope in ("fireAndForget", "oneShotCommand", "appConnect"):
            raw = shop.raw(f"event: {envelope}\n\n".encode())
            assert read_all(raw) == [("replyError", f"nobody subscribes to {envelope}")]
    shop.carries_on(3)


def test_events_wait_while_their_signal_is_muted(shop):
    with app_connect(shop.address, "hello") as near:
        [(far, _)] = shop.apps.wait(1)
        assert near.receive(PATIENCE).type == "welcome"
        with far.signals.event.muted():
            near.send_event("one"), near.send_event("two")
            assert far.receive(PATIENCE).data == "one"
        assert near.receive(PATIENCE).data == "TWO"
