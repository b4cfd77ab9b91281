import os

from django.conf import settings

import simpleio

users = simpleio.server.bearer_tokens({os.environ["TOKEN"]: "alice"})
server = simpleio.Server(settings.DATABASE_URL, authenticate=users)
