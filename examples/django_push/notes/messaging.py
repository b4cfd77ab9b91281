import simpleio

server = simpleio.django.server()


@server.may_subscribe
def may_subscribe(user, topic):
    return topic == f"jobs:{user}"  # a user's name is str(user.pk)
