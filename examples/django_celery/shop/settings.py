"""A shop on PostgreSQL, with Celery on Redis. In the folder above, with both of those running:

python3 -m venv .venv && . .venv/bin/activate && pip install "../..[postgres,redis]" celery django uvicorn
export DATABASE_URL=postgresql://localhost/shop BROKER_URL=redis://localhost/0 TOKEN=change-me
export DJANGO_SETTINGS_MODULE=shop.settings
python -m django migrate --run-syncdb && python -m django test
celery -A shop.tasks worker &
uvicorn shop.asgi:application --workers 2

A client that sends "tea" with the event "order" gets the reply "accepted", and then a "shipped" message.
"""

import os
from urllib.parse import unquote, urlsplit

url = urlsplit(os.environ["DATABASE_URL"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": url.path[1:],
        "USER": url.username,
        "PASSWORD": unquote(url.password or ""),
        "HOST": url.hostname,
        "PORT": url.port,
    }
}
SECRET_KEY = os.urandom(32).hex()  # this site signs nothing
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
