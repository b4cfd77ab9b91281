import os

from django.contrib.auth.models import User
from django.db import connection, transaction

import simpleio

from .models import Deposit

server = simpleio.django.server()
server.may_subscribe(lambda user, topic: User.objects.filter(pk=user, username=topic).exists())


@server.signals.connected.connect
def count_users(server, user):
    User.objects.count()


@server.on("deposit", body=int)
@transaction.atomic
def deposit(message):
    if server.first_time(message, connection):
        Deposit.objects.create(owner=message.user, amount=message.body)
        server.send(message.user, message.body, "receipt", transaction=connection)
    if message.body < 0:
        raise simpleio.Reject("not a deposit", data={"least": 0})
    return Deposit.objects.filter(owner=message.user).count()


@server.on("name")
def name(message):
    return User.objects.get(pk=message.user).username, os.getpid()


@server.on("async name")
async def async_name(message):
    return (await User.objects.aget(pk=message.user)).username, os.getpid()
