"""The project's own tests, which `test_django.py` runs under each runner."""

from django.contrib.auth.models import User
from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase

import simpleio
from simpleio.testing import call, clear, pair

from .messaging import server
from .models import Deposit


class WithAlice:
    def setUp(self):
        clear(server)
        self.alice = User.objects.create(username="alice")

    def receipts(self):
        return [message.body for message in server.mailbox(self.alice.pk).peek()]


class InATransaction(WithAlice, TestCase):
    def test_the_store_is_memory(self):
        server.send(self.alice.pk, "only here")
        assert self.receipts() == ["only here"] and "memory://" in repr(server)

    def test_handlers_see_the_tests_rows(self):
        assert call(server, self.alice.pk, event="name")[0] == "alice"
        assert call(server, self.alice.pk, event="async name")[0] == "alice"

    def test_a_send_follows_on_commit(self):
        with self.captureOnCommitCallbacks(execute=True):
            assert call(server, self.alice.pk, 5, "deposit") == 1
            assert self.receipts() == []
        assert self.receipts() == [5]

    def test_a_repeat_acts_once(self):
        assert [call(server, self.alice.pk, 5, "deposit", id=id) for id in "aab"] == [1, 1, 2]

    def test_a_refusal_rolls_everything_back(self):
        with self.captureOnCommitCallbacks(execute=True), self.assertRaises(simpleio.RemoteError) as caught:
            call(server, self.alice.pk, -1, "deposit", id="a")
        assert (str(caught.exception), caught.exception.data) == ("not a deposit", {"least": 0})
        assert self.receipts() == [] and not Deposit.objects.exists()
        assert call(server, self.alice.pk, 1, "deposit", id="a") == 1


class WithTheTestClient(WithAlice, TestCase):
    def test_the_view_knows_the_login(self):
        server.send(self.alice.pk, "for alice")
        poll = {"path": "/messages?client=1", "headers": {"Prefer": "wait=0"}}
        self.client.force_login(self.alice)
        self.assertContains(self.client.get(**poll), "for alice")
        self.client.logout()
        assert self.client.get(**poll).status_code == 401


class WithAClient(WithAlice, TransactionTestCase):
    def test_a_pair_serves_both_kinds_and_leaves_no_connection(self):
        with pair(server, user=self.alice.pk) as (_, client):
            assert client.send(event="name").result(10)[0] == "alice"
            assert client.send(event="async name").result(10)[0] == "alice"
            assert client.send(7, "deposit").result(10) == 1
            assert client.receive(10).body == 7

    def test_a_rollback_sends_nothing(self):
        with transaction.atomic():
            delivery = server.send(self.alice.pk, 1, transaction=connection)
            transaction.set_rollback(True)
        assert "rolled back" in str(delivery.exception(10)) and self.receipts() == []
