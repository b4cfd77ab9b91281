"""The Redis store under Sentinel and in a cluster: failovers and slot moves on real nodes, and URLs."""

import contextlib
import re
import time
import traceback
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import redis
import trustme
from support import PATIENCE, Seen, eventually, free_port
from test_store_contract import UNHURRIED, Listener

import simpleio
from simpleio.server import stores
from simpleio.server.stores.redis import connections, discovery, scripts

ALICE = scripts.tagged(scripts.tag_of("alice"), "record:alice")
SLOT = discovery.slot_of(ALICE)

Member = namedtuple("Member", "id port bus")


@pytest.fixture(autouse=True)
def patient_discovery(monkeypatch):
    """A sentinel or a node gets a second to say where the primaries are. One that is dead refuses at once."""
    monkeypatch.setattr(discovery, "LOOK_UP_PATIENCE_S", PATIENCE)


class Topology:
    """Nodes whose password is hunter2. Each is a process with an ``admin`` client.

    None is taken for dead until a test asks for that, or a busy machine would cause failovers of its own.
    """

    def __init__(self, programs, stack):
        self.programs, self.stack = programs, stack

    def start_node(self, *options, port=None):
        port = port or free_port()
        files = ["--appendonly", "no", "--dbfilename", f"{port}.rdb", "--repl-diskless-sync-delay", 0]
        node = self.programs.redis(*files, "--masterauth", "hunter2", *options, port=port)
        with redis.Redis.from_url(node.url) as client:
            client.config_set("requirepass", "hunter2")
        node.admin = self.stack.enter_context(redis.Redis.from_url(node.url, password="hunter2"))
        return node

    def await_replica(self):
        offset = self.primary.admin.info("replication")["master_repl_offset"]

        def has_caught_up():
            info = self.replica.admin.info("replication")
            return info.get("master_link_status") == "up" and info["slave_repl_offset"] >= offset

        eventually(has_caught_up)


class Sentinels(Topology):
    """The first sentinel in the URL is down."""

    def __init__(self, programs, stack):
        super().__init__(programs, stack)
        self.primary = self.start_node()
        self.replica = self.start_node("--replicaof", "127.0.0.1", self.primary.port)
        self.await_replica()
        port = free_port()
        settings = f"""
            bind 127.0.0.1
            port {port}
            logfile sentinel.log
            requirepass hunter3
            sentinel monitor shop 127.0.0.1 {self.primary.port} 1
            sentinel auth-pass shop hunter2
            sentinel down-after-milliseconds shop 60000
            sentinel failover-timeout shop 6000
        """
        command = ["redis-server", programs.write("sentinel.conf", settings), "--sentinel"]
        self.sentinel = programs.serving(programs.start(*command), port)
        self.admin = stack.enter_context(redis.Redis("127.0.0.1", port, password="hunter3"))
        eventually(
            lambda: any(each["master-link-status"] == "ok" for each in self.admin.sentinel_slaves("shop"))
        )
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{port}"
        self.url = f"redis+sentinel://:hunter2@{hosts}/shop/2?sentinel_password=hunter3"

    def give_up_nodes_after(self, milliseconds):
        self.admin.execute_command("SENTINEL", "SET", "shop", "down-after-milliseconds", milliseconds)

    def fail_over(self):
        """Only the sentinel is asked how far it is: it cuts the connections of the node that it promotes."""
        self.admin.execute_command("SENTINEL", "FAILOVER", "shop")
        eventually(lambda: self.admin.sentinel_master("shop")["port"] == self.replica.port)


class Cluster(Topology):
    """Three primaries. ``primary`` has Alice's slot, is the one in the URL, and alone has a replica.

    Each node starts with a file that lists them all. Nodes that have to meet do so quickly only with a
    short timeout, and that also makes them forget a slow one for good.
    """

    def __init__(self, programs, stack):
        super().__init__(programs, stack)
        members = [Member(f"{number + 1:040}", free_port(), free_port()) for number in range(4)]
        self.nodes = [self._start_member(member, members) for member in members]
        *self.primaries, self.replica = self.nodes
        self.primary = self.primaries[SLOT // 5462]
        self.other = self.primaries[SLOT // 5462 - 1]
        eventually(lambda: all(map(self._is_ready, self.nodes)))
        self.await_replica()
        self.url = f"redis+cluster://:hunter2@127.0.0.1:{self.primary.port}"

    def give_up_nodes_after(self, milliseconds):
        for node in self.nodes:
            if node.poll() is None:
                node.admin.config_set("cluster-node-timeout", milliseconds)

    def _start_member(self, member, members):
        def line(number, each):
            address = f"{each.id} 127.0.0.1:{each.port}@{each.bus} {'myself,' * (each is member)}"
            if each is members[-1]:
                return f"{address}slave {members[SLOT // 5462].id} 0 0 0 connected\n"
            slots = f"{5462 * number}-{min(5462 * number + 5461, 16383)}"
            return f"{address}master - 0 0 {number + 1} connected {slots}\n"

        lines = [line(number, each) for number, each in enumerate(members)]
        file = self.programs.write(f"{member.bus}.conf", "".join(lines) + "vars currentEpoch 3\n")
        options = ["--cluster-enabled", "yes", "--cluster-port", member.bus, "--cluster-config-file", file]
        options += ["--cluster-node-timeout", 60_000, "--cluster-replica-validity-factor", 0]
        node = self.start_node(*options, port=member.port)
        node.id = member.id
        return node

    def _is_ready(self, node):
        """It takes commands, and has had a pong from each of the others."""
        known = [line.split() for line in node.admin.execute_command("CLUSTER", "NODES").splitlines()]
        has_heard = all(b"myself" in fields[2] or int(fields[5]) for fields in known)
        return has_heard and b"cluster_state:ok" in node.admin.execute_command("CLUSTER", "INFO")

    def begin_move(self):
        self.other.admin.execute_command("CLUSTER", "SETSLOT", SLOT, "IMPORTING", self.primary.id)
        self.primary.admin.execute_command("CLUSTER", "SETSLOT", SLOT, "MIGRATING", self.other.id)

    def move_keys(self):
        while keys := self.primary.admin.execute_command("CLUSTER", "GETKEYSINSLOT", SLOT, 100):
            self.primary.admin.migrate("127.0.0.1", self.other.port, keys, 0, 5000, auth="hunter2")

    def end_move(self):
        for node in (self.other, self.primary):
            node.admin.execute_command("CLUSTER", "SETSLOT", SLOT, "NODE", self.other.id)


class Traffic:
    """Messages both ways. Alice's client is served by one worker, and another sends to it."""

    def __init__(self, url, stack, new_client):
        self.down, self.up, self.count = Seen(), Seen(), 0
        serving = simpleio.Server(url, authenticate=lambda request: "alice")
        serving.on()(self.up.body)
        self.sender = simpleio.Server(url, authenticate=lambda request: "alice")
        stack.callback(self.sender.close)
        self.client = new_client(stack.enter_context(simpleio.serve(serving)).url)
        self.client.on()(self.down.body)
        self.client.connect()

    def flow(self, count=10):
        deliveries = []
        for body in range(self.count, self.count + count):
            deliveries += [
                self.client.send(body),
                eventually(partial(unless_failing, self.sender.send, "alice", body)),
            ]
        self.count += count
        for delivery in deliveries:
            delivery.result(PATIENCE)
        assert self.down == self.up == list(range(self.count))


def unless_failing(function, *arguments):
    with contextlib.suppress(simpleio.StoreError):
        return function(*arguments)


def open_store(stack, url):
    return stack.enter_context(contextlib.closing(stores.opener(url, timings=UNHURRIED)(Listener())))


def count_up(transaction):
    transaction.state.size += 1
    return transaction.state.size


def refusal(stack, url):
    with pytest.raises(simpleio.StoreError) as caught:
        open_store(stack, url).count()
    assert "hunter" not in "".join(traceback.format_exception(caught.value, limit=0))
    return f"{caught.value.cause}: {caught.value}"


def error_count(node, name):
    return node.admin.info("errorstats").get(f"errorstat_{name}", {"count": 0})["count"]


@pytest.mark.parametrize("kind", [Sentinels, Cluster])
@pytest.mark.slow
def test_messages_flow_across_a_failover(kind, programs, stack, new_client):
    topology = kind(programs, stack)
    traffic = Traffic(topology.url, stack, new_client)
    traffic.flow()
    store = open_store(stack, topology.url)
    assert store.count() == 1
    waiting = traffic.sender.send("bob", "kept")
    topology.await_replica()
    programs.kill(topology.primary)
    topology.give_up_nodes_after(500 if kind is Sentinels else 1000)
    traffic.flow()
    assert topology.replica.admin.info("replication")["role"] == "master"
    assert "bob" in eventually(lambda: unless_failing(lambda: store.keys("")))
    assert not waiting.done()


def test_sentinels_are_followed_while_the_old_primary_lives_and_may_then_all_die(programs, stack):
    topology = Sentinels(programs, stack)
    store = open_store(stack, topology.url)
    assert "hunter" not in store.name and store.count() == 0
    assert re.match(
        "login refused: .*sentinel_password", refusal(stack, topology.url.replace("hunter3", "hunter4"))
    )
    assert "login refused: " in refusal(stack, topology.url.replace("hunter2", "hunter4"))
    assert "'shed'" in refusal(stack, topology.url.replace("shop", "shed"))
    # Ten seconds on, the sentinel would demote the old primary, and cut its connections.
    topology.primary.admin.execute_command("ACL SETUSER default -slaveof -replicaof")
    topology.fail_over()
    assert topology.replica.admin.info("replication")["role"] == "master"
    eventually(
        lambda: store.count() == 0 and any(each["db"] == "2" for each in topology.replica.admin.client_list())
    )
    programs.kill(topology.sentinel)
    store._connections._look()
    assert store.update("alice", count_up) == 1


@pytest.mark.slow
def test_messages_flow_across_a_slot_move(programs, stack, new_client):
    cluster = Cluster(programs, stack)
    traffic = Traffic(cluster.url, stack, new_client)
    traffic.flow()
    cluster.begin_move()
    with ThreadPoolExecutor() as pool:
        flowing = pool.submit(traffic.flow, 30)
        eventually(lambda: error_count(cluster.primary, "TRYAGAIN") or error_count(cluster.primary, "ASK"))
        cluster.move_keys()
        eventually(lambda: error_count(cluster.other, "TRYAGAIN"))  # so an ASK was followed
        cluster.end_move()
        flowing.result(PATIENCE)
    assert cluster.other.admin.exists(ALICE)


@pytest.mark.slow
def test_each_node_is_checked_and_timed_and_no_commit_is_repeated(programs, stack, monkeypatch, new_server):
    def lose_answer(connection, commands):
        monkeypatch.setattr(connections, "_trip", trip)
        trip(connection, commands)
        raise redis.ConnectionError("lost")

    trip = connections._trip
    cluster = Cluster(programs, stack)
    store, users = open_store(stack, cluster.url), [f"u{n}" for n in range(100)]
    assert store.update_each(users, count_up) == [1] * 100 and sorted(store.keys("")) == sorted(users)
    assert all(node.admin.dbsize() for node in cluster.primaries)
    store.heartbeat([token := f"{Listener.origin}.1"])
    assert max(store.update_each(users, lambda transaction: transaction.since_heartbeat(token))) < PATIENCE

    assert store.update("alice", count_up) == 1
    monkeypatch.setattr(connections, "_trip", lose_answer)
    with pytest.raises(simpleio.StoreError, match="lost"):
        store.update("alice", count_up)
    assert store.update("alice", count_up) == 3

    wrong = store._clocks[scripts.tag_of("alice") - 1]
    wrong.learn(time.time() + 3600, time.monotonic())
    times = []
    store.update("alice", lambda transaction: times.append(transaction.now))
    assert times == [pytest.approx(time.time(), abs=PATIENCE)] and wrong.now() > time.time() + 3000

    cluster.other.admin.config_set("maxmemory", 100_000_000, "maxmemory-policy", "allkeys-lru")
    assert "allkeys-lru" in refusal(stack, cluster.url)
    cluster.other.admin.config_set("maxmemory-policy", "noeviction")
    cluster.primary.admin.config_set("maxmemory", 1)
    sender = new_server(cluster.url)
    with pytest.raises(simpleio.StoreError) as caught:
        sender.send("alice")
    cluster.primary.admin.config_set("maxmemory", 0)
    assert caught.value.cause == "full" and sender.send("alice").id
    assert "login refused: " in refusal(stack, cluster.url.replace("hunter2", "hunter4"))
    assert "redis+cluster://" in refusal(stack, cluster.url.replace("+cluster", ""))
    cluster.primaries[discovery.slot_of("simpleio:format") // 5462].admin.set("simpleio:format", 99)
    assert "simpleio:format" in refusal(stack, cluster.url)


@pytest.mark.slow
def test_tls_to_sentinels_and_to_a_cluster(programs, stack, tmp_path):
    def tls(port):
        files = [
            "--tls-cert-file",
            "redis.pem",
            "--tls-key-file",
            "redis.pem",
            "--tls-ca-cert-file",
            "ca.pem",
        ]
        return ["--tls-port", port, *files, "--tls-auth-clients", "no", "--tls-replication", "yes"]

    authority, port, bus, sentinel = trustme.CA(), free_port(), free_port(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "redis.pem")
    clustered = ["--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-announce-ip", "127.0.0.1"]
    node = programs.redis(*tls(port), *clustered, "--tls-cluster", "yes", "--appendonly", "no")
    with redis.Redis.from_url(node.url) as admin:
        admin.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: b"cluster_state:ok" in admin.execute_command("CLUSTER", "INFO"))
    settings = f"bind 127.0.0.1\nport 0\nlogfile sentinel.log\nsentinel monitor shop 127.0.0.1 {port} 1\n"
    command = ["redis-server", programs.write("sentinel.conf", settings), "--sentinel", *tls(sentinel)]
    programs.serving(programs.start(*command), sentinel)
    urls = [f"rediss+cluster://127.0.0.1:{port}", f"rediss+sentinel://127.0.0.1:{sentinel}/shop"]
    for count, url in enumerate(urls, 1):
        assert open_store(stack, f"{url}?ssl_ca_certs={tmp_path}/ca.pem").update("alice", count_up) == count
        assert refusal(stack, url)  # the certificate is not trusted
        assert open_store(stack, f"{url}?ssl_cert_reqs=none").count() == 1


def test_what_is_down_or_is_no_cluster_is_named(stack, redis_server):
    assert "down: Redis: no sentinel" in refusal(
        stack, f"rediss+sentinel://:hunter2@127.0.0.1:{free_port()}/shop"
    )
    assert "cluster's slots" in refusal(stack, f"rediss+cluster://:hunter2@127.0.0.1:{free_port()}")
    assert "cluster support disabled" in refusal(stack, redis_server.url.replace("redis", "redis+cluster"))


@pytest.mark.parametrize(
    "url",
    [
        "redis+sentinel://:hunter2@127.0.0.1:26379",
        "redis+sentinel://:hunter2@127.0.0.1,/shop",
        "redis+sentinel://:hunter2@127.0.0.1/shop/zero",
        "redis+sentinel://me:12/hunter2@127.0.0.1/shop",
        "redis+cluster://:hunter2@127.0.0.1:7000/1",
        "redis+cluster://:hunter2@127.0.0.1:port",
        "redis+cluster://me:12?hunter2@127.0.0.1",
        "redis+cluster://me:hunter2",
        "redis+sentinel://127.0.0.1/shop&sentinel_password=hunter2",
        "redis+cluster://:hunter2@127.0.0.1?colour=red",
    ],
)
def test_a_mistaken_url_shows_how_to_write_one(url):
    with pytest.raises(ValueError, match=r"write redis\+") as caught:
        stores.opener(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value, limit=0))
