"""Asks for a streamed response without our client, so that a test decides when it is read."""

import json

import requests
from support import PATIENCE


def open_stream(url, client="tab", post=requests.post, **options):
    """Open a session, and poll in it."""
    body = {"client": client, "stream": "stream", "run": "run"}
    session = post(url, json=body, timeout=PATIENCE, **options).json()["session"]
    headers = {"Accept": "text/event-stream, application/json"}
    body["session"] = session
    return post(url, json=body, headers=headers, stream=True, timeout=PATIENCE, **options)


def is_stream(response):
    assert response.status_code == 200
    return response.headers["Content-Type"].startswith("text/event-stream")


def events(response):
    return (json.loads(line[5:]) for line in response.iter_lines(None) if line.startswith(b"data:"))


def bodies(event):
    return [message["body"] for message in event["messages"]]
