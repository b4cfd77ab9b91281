import threading

from django.contrib import auth
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.http import JsonResponse
from django.urls import path

import simpleio

from .messaging import server


def login(request, name):
    auth.login(request, User.objects.get_or_create(username=name)[0])
    return page(request)


def logout(request):
    auth.logout(request)
    return page(request)


def page(request):
    return JsonResponse({"user": request.user.pk, "threads": threading.active_count(), **server.stats()})


@transaction.atomic
def publish(request, name, text):
    server.topic(name).publish(text, transaction=connection)
    return page(request)


urlpatterns = [
    path("login/<name>", login),
    path("logout", logout),
    path("page", page),
    path("publish/<name>/<text>", publish),
    path("messages", simpleio.django.view(server)),
]
