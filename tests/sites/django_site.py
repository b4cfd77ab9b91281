"""A Django site on PostgreSQL, with a login, a page that uses the database, and our view."""

import asyncio
import json
import os

import a2wsgi
import django
from asgiref.wsgi import WsgiToAsgi
from django.conf import settings
from django.contrib import auth
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path

import simpleio

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1", "testserver"],
    SECRET_KEY="key",
    SESSION_SAVE_EVERY_REQUEST=True,
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": "127.0.0.1",
            "PORT": os.environ["DATABASE_PORT"],
            "USER": "test",
            "NAME": "postgres",
            "ATOMIC_REQUESTS": True,
            "OPTIONS": json.loads(os.environ.get("DATABASE_OPTIONS", "{}")),
        }
    },
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        f"{__name__}.audit",
    ],
)
django.setup()
timings = simpleio.server.rules.Timings(login_fresh=float(os.environ.get("LOGIN_FRESH", 1)))
server = simpleio.Server(
    "memory://", authenticate=lambda request: request.user.get_username(), timings=timings
)
server.on()(lambda message: django.db.connection.in_atomic_block)


async def authenticate(request):
    return (await request.auser()).get_username()


if os.environ.get("AUTHENTICATE") == "async":
    server = simpleio.Server("memory://", authenticate=authenticate, timings=timings)
    server.on()(lambda message: django.db.connection.in_atomic_block)
server.may_subscribe(lambda user, topic: auth.get_user_model().objects.filter(username=topic).exists())
server.may_work(lambda user, queue: auth.get_user_model().objects.filter(username=queue).exists())
view = getattr(simpleio.django, os.environ.get("VIEW", "view"))


@server.on("count")
async def count(message):
    return await auth.get_user_model().objects.filter(username=message.user).acount()


@server.on("count slowly")
async def count_slowly(message):
    await server.asend(message.user, "started")
    await asyncio.sleep(1)
    return await count(message)


def audit(get_response):
    def middleware(request):
        response = get_response(request)
        response["Body-Size"] = len(request.body)
        return response

    return middleware


def login(request, name):
    auth.login(request, auth.get_user_model().objects.get_or_create(username=name)[0])
    return page(request)


def page(request):
    return JsonResponse({"user": request.user.get_username(), **server.stats()})


def send(request, name):
    server.send(name, "secret")
    server.topic(name).publish("news")
    return page(request)


def submit(request, name, count):
    server.queue(name).submit_many(range(count))
    return page(request)


def jobs(request, name):
    status = server.queue(name).status()
    return JsonResponse({"workers": len(status.workers), "running": status.running, "ended": status.ended})


urlpatterns = [
    path("login/<name>", login),
    path("page", page),
    path("send/<name>", send),
    path("submit/<name>/<int:count>", submit),
    path("jobs/<name>", jobs),
    path("messages", view(server, stream="STREAM" in os.environ)),
]
wsgi = get_wsgi_application()
asgi = get_asgi_application()
behind_asgiref = WsgiToAsgi(wsgi)
behind_a2wsgi = a2wsgi.WSGIMiddleware(wsgi)
