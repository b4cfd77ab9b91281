from django.urls import path

import simpleio

from .orders import server

urlpatterns = [path("messages", simpleio.django.view(server))]  # for runserver and WSGI
