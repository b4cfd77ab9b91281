"""A shop on PostgreSQL. Set DATABASE_URL, BROKER_URL and TOKEN, and run these in the folder above.

export DJANGO_SETTINGS_MODULE=shop.settings
python -m django migrate --run-syncdb
python -m django runserver
celery -A shop.tasks worker
"""

import os
from urllib.parse import unquote, urlsplit

DATABASE_URL = os.environ["DATABASE_URL"]
url = urlsplit(DATABASE_URL)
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
