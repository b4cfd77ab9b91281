"""What all the players share: the logs, a JSON array a line, and how to make a server or a client."""

import json
import logging
import os
import time

import simpleio


def log_to(name):
    file = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    return lambda *fields: os.write(file, json.dumps([*fields, os.getpid(), time.time()]).encode() + b"\n")


log = log_to("log")


def authenticate(request):
    user = request.headers["User"]
    return None if os.path.exists(f"revoked-{user}") else user


def new_server(**options):
    logging.getLogger("simpleio").setLevel(logging.CRITICAL)
    return simpleio.Server(os.environ["STORE"], authenticate=authenticate, **options)


def new_client(user, **options):
    logging.getLogger("simpleio").setLevel(logging.CRITICAL)
    return simpleio.Client(**options, headers={"User": user}, backoff=simpleio.Backoff(0.01, 0.5))


def turns(seconds, rate):
    """Numbers for so many seconds, and until two seconds' worth, at ``rate``, have come after any restore."""
    number, least, end = 0, 2 * rate, time.monotonic() + seconds
    while number < least or time.monotonic() < end:
        yield number
        number += 1
        if os.path.exists("restore-ahead"):
            least = number + 2 * rate
