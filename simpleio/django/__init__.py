"""simpleio in a Django site: `server` takes the site's login and database, and `asgi` or a view serves it."""

from .application import asgi
from .site_server import server
from .views import async_view, view

__all__ = ["asgi", "async_view", "server", "view"]
