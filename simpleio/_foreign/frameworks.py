"""What we need of Django and Flask, and can get in no public way."""

import io
import sys
from typing import Any

FLASK_LOGIN_USER = "_login_user"  # in `g`; Flask-Login loads it again when it is missing


def django_is_testing() -> bool:
    """Whether ``setup_test_environment`` is in force, as every runner of Django's tests has it."""
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def keep_django_body(request: Any, body: bytes) -> None:
    """Leave things as ``request.body`` does, for middleware that reads it after us."""
    request._stream.close()
    vars(request).update(_body=body, _stream=io.BytesIO(body))


def forget_django_user(request: Any) -> None:
    for cached in ("user", "_cached_user", "_acached_user"):
        vars(request).pop(cached, None)


def keep_flask_body(request: Any, body: bytes) -> None:
    """Put it where ``get_data`` and ``get_json`` look, if a later hook calls them."""
    vars(request)["_cached_data"] = body


def swap_flask_session(context: Any, session: object) -> object:
    """Give a request's context another session, and return the one that it had."""
    name = "_session" if hasattr(context, "_session") else "session"  # renamed in Flask 3.1.3
    original = getattr(context, name)
    setattr(context, name, session)
    return original
