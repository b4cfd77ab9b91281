"""Gives a request its session and user as Django's middleware would, for a look that changes nothing."""

from importlib import import_module
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.utils.functional import SimpleLazyObject


def load_login(request: Any, session_key: str | None) -> None:
    """Each is loaded when it is first used. The session is never saved, and keeps its key."""
    session = request.session = import_module(settings.SESSION_ENGINE).SessionStore(session_key)
    # After a change of SECRET_KEY, loading the user gives the session a new key. No cookie would carry it.
    session.cycle_key, session.acycle_key = lambda: None, _nothing
    request.user = SimpleLazyObject(lambda: auth.get_user(request))
    request.auser = lambda: auth.aget_user(request)


async def _nothing() -> None:
    pass
