import time
import uuid

from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError
from notes.messaging import server

STEPS = 10


class Command(BaseCommand):
    help = "Pretend to build a report, and show its progress in the user's pages."

    def add_arguments(self, parser):
        parser.add_argument("username")
        parser.add_argument("title")
        parser.add_argument("--seconds", type=float, default=5)

    def handle(self, username, title, seconds, **options):
        if (user := User.objects.filter(username=username).first()) is None:
            raise CommandError(f"there is no user {username!r}")
        job = {"id": uuid.uuid4().hex, "title": title, "steps": STEPS}
        for done in range(1, STEPS + 1):
            time.sleep(seconds / STEPS)  # the work
            server.send(user.pk, {**job, "done": done}, "progress")
        return "Done"
