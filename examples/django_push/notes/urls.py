from django.contrib.auth.views import LoginView
from django.urls import path

import simpleio

from .messaging import server

urlpatterns = [path("login", LoginView.as_view()), path("messages", simpleio.django.view(server))]
