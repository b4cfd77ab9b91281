import os

from celery import Celery
from django.db import connection, transaction

app = Celery("bank", broker=os.environ.get("BROKER_URL"))


@app.task
@transaction.atomic
def announce(name, text):
    from .messaging import server

    server.topic(name).publish(text, transaction=connection)
    transaction.set_rollback(text == "rolled back")
