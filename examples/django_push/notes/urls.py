from django.contrib.auth.decorators import login_required
from django.contrib.auth.views import LoginView, LogoutView
from django.shortcuts import render
from django.urls import path
from django.views.decorators.cache import never_cache

import simpleio

from .messaging import server


@never_cache  # or Back could show the last user's page
@login_required
def jobs(request):
    return render(request, "jobs.html", {"user": request.user})


urlpatterns = [
    path("", jobs),
    path("login", LoginView.as_view(next_page="/", redirect_authenticated_user=True)),
    path("logout", LogoutView.as_view(next_page="/")),
    path("messages", simpleio.django.view(server, stream=True)),
]
