"""Answers that come token by token. Run these in this folder, and open the address that uvicorn prints::

    pip install ../.. fastapi uvicorn
    uvicorn app:app

The page follows one topic, which has its visitor's questions and answers.
"""

import asyncio
import hashlib
import re
import secrets
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse

import simpleio


async def stand_in_model(question):
    """Not a language model: it only repeats the question. Put yours here."""
    for token in re.findall(r"\s*\S+", f"I am a stand-in for a model, so I can only repeat:\n\n{question}"):
        await asyncio.sleep(0.1)
        yield token


def user_of(cookie):
    """Use your site's login. A user's name is no secret, so it is not the cookie itself."""
    return hashlib.sha256(cookie.encode()).hexdigest() if cookie else None


server = simpleio.Server("sqlite:///answers.db", authenticate=lambda r: user_of(r.cookies.get("visitor")))
server.may_subscribe(lambda user, topic: topic == f"answers:{user}")
app = FastAPI()
app.add_route("/messages", server.asgi)
tasks = set()  # asyncio keeps only weak references to them


@app.get("/")
def page(request: Request):
    cookie = request.cookies.get("visitor") or secrets.token_urlsafe()
    html = Path(__file__).with_name("page.html").read_text("utf-8").replace("USER", user_of(cookie))
    response = HTMLResponse(html, headers={"Cache-Control": "no-store"})
    response.set_cookie("visitor", cookie, httponly=True)
    return response


@server.on("ask")
async def ask(message):
    if not isinstance(question := message.body, str) or not question.strip() or len(question) > 10_000:
        raise simpleio.Reject("A question must have 1 to 10,000 characters.")
    topic, id = server.topic(f"answers:{message.user}"), secrets.token_hex(8)
    await topic.apublish({"id": id, "text": question}, event="question")
    writer = asyncio.create_task(write(topic, id, question))
    for task in writer, asyncio.create_task(show_alive(topic, id, writer)):
        tasks.add(task)
        task.add_done_callback(tasks.discard)


async def write(topic, id, question):
    async for token in stand_in_model(question):
        await topic.apublish({"id": id, "text": token}, event="token")
    await topic.apublish({"id": id}, event="end")


async def show_alive(topic, id, writer):
    """A process that is killed cannot say so. This key then runs out."""
    while not writer.done():
        await topic.apublish({"id": id}, event="alive", key=id, ttl=5)
        await asyncio.wait([writer], timeout=1)
