from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError
from notes.messaging import server


class Command(BaseCommand):
    help = "Send a text to a user, and wait until one of their clients has it."

    def add_arguments(self, parser):
        parser.add_argument("username")
        parser.add_argument("text")

    def handle(self, username, text, **options):
        if (user := User.objects.filter(username=username).first()) is None:
            raise CommandError(f"there is no user {username!r}")
        try:
            server.send(user.pk, text).result(timeout=10)
        except TimeoutError:
            return "Stored until they connect"
        return "Delivered"
