from django.db import connection, transaction

from .messaging import server
from .models import Order
from .tasks import ship


@server.on("order", body=str)
@transaction.atomic
def order(message):
    if server.first_time(message, connection):
        Order.objects.create(customer=message.user, item=message.body)
    transaction.on_commit(lambda: ship.delay(message.user))  # on a repeat too: the first run may have died
    return "accepted"
