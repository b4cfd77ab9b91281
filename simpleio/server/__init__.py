"""The server, for WSGI and ASGI."""

from .api import Server
from .http.auth import anonymous, bearer_tokens
from .http.embedded import Running, serve

__all__ = ["Running", "Server", "anonymous", "bearer_tokens", "serve"]
