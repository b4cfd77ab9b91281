import django
from django.core.asgi import get_asgi_application

import simpleio

django.setup()

from .orders import server  # noqa: E402 (its handlers import models)

application = simpleio.django.asgi(server, "/messages", get_asgi_application())
