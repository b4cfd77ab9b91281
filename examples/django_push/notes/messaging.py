from django.contrib.auth.models import User

import simpleio

server = simpleio.Server("sqlite:///messages.db", authenticate=lambda request: request.user.pk)


@server.on("whoami")
def whoami(message):
    return User.objects.get(pk=message.user).username
