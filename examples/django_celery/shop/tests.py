from django.test import TestCase

import simpleio

from .models import Order
from .orders import server
from .tasks import ship


class Orders(TestCase):
    def setUp(self):
        simpleio.testing.clear(server)

    def test_a_repeated_order_is_taken_once(self):
        for _ in range(2):
            reply = simpleio.testing.call(server, "alice", "tea", event="order", id="same")
            self.assertEqual(reply, "accepted")
        self.assertEqual(Order.objects.count(), 1)

    def test_the_customer_hears_of_a_shipment(self):
        Order.objects.create(customer="alice", item="tea")
        with self.captureOnCommitCallbacks(execute=True):
            ship("alice")
        self.assertEqual([message.body for message in server.mailbox("alice").peek()], ["tea"])
