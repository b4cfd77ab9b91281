import time
from contextlib import suppress
from threading import Event, Thread

from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError
from notes.messaging import server

from simpleio import StoreError


def pulse(topic, key, ended):
    """A killed process cannot say so. So a live one renews a brief key, however long a step takes."""
    while not ended.wait(1):
        with suppress(StoreError):
            topic.publish(True, key=f"alive:{key}", ttl=5)


class Command(BaseCommand):
    help = "Pretend to build a report, and show its progress in the user's pages for a day."

    def add_arguments(self, parser):
        parser.add_argument("username")
        parser.add_argument("title")
        parser.add_argument("--seconds", type=float, default=10)

    def handle(self, username, title, seconds, **options):
        if (user := User.objects.filter(username=username).first()) is None:
            raise CommandError(f"there is no user {username!r}")
        topic, key, ended = server.topic(f"jobs:{user.pk}"), str(time.time_ns()), Event()
        topic.publish(True, key=f"alive:{key}", ttl=5)
        Thread(target=pulse, args=(topic, key, ended)).start()
        try:
            for done in range(11):
                time.sleep(seconds / 10 if done else 0)  # the work
                topic.publish({"title": title, "done": done, "steps": 10}, key=key, ttl=24 * 3600)
        finally:
            ended.set()
