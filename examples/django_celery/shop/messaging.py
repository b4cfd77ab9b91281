import os

import simpleio

users = simpleio.server.bearer_tokens({os.environ["TOKEN"]: "alice"})
server = simpleio.django.server(authenticate=users)
