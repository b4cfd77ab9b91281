from django.contrib.auth.decorators import login_required
from django.contrib.auth.views import LoginView, LogoutView
from django.shortcuts import render
from django.urls import path

import simpleio

from .messaging import server


@login_required
def jobs(request):
    return render(request, "jobs.html", {"user": request.user})


urlpatterns = [
    path("", jobs),
    path("login", LoginView.as_view()),
    path("logout", LogoutView.as_view()),
    path("messages", simpleio.django.view(server)),
]
