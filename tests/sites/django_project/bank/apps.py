from django.apps import AppConfig


class Bank(AppConfig):
    name = "bank"

    def ready(self):
        from . import messaging  # noqa: F401 (the server is made before any test runner starts)
