import json
import os

DATABASES = {"default": json.loads(os.environ["DATABASE"])}
SECRET_KEY, *SECRET_KEY_FALLBACKS = os.environ.get("KEYS", "key").split()
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "bank.urls"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions", "bank"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
SESSION_SAVE_EVERY_REQUEST = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
