from pathlib import Path
from secrets import token_urlsafe

BASE_DIR = Path(__file__).resolve().parents[1]
if not (key_file := BASE_DIR / "secret.key").exists():  # a new key at each start would log everyone out
    key_file.touch(0o600)
    key_file.write_text(token_urlsafe(50))
SECRET_KEY = key_file.read_text()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "notes.urls"
LOGIN_URL = "/login"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions", "notes"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "site.db"}}
