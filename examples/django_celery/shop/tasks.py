import os

from celery import Celery
from django.apps import apps
from django.db import connection, transaction

from .messaging import server

app = Celery("shop", broker=os.environ["BROKER_URL"])


@app.task
@transaction.atomic
def ship(customer):
    orders = apps.get_model("shop.Order").objects  # Celery imports this module before Django is ready
    for order in orders.select_for_update().filter(customer=customer, shipped=False):
        order.shipped = True
        order.save()
        server.send(customer, order.item, event="shipped", transaction=connection)
