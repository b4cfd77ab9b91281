from django.core.asgi import get_asgi_application

import simpleio

site = get_asgi_application()

from .messaging import server  # noqa: E402

application = simpleio.django.asgi(server, "/messages", site)
