"""A FastAPI site that hands a job to a connected client, and answers with the client's result.

Run these in this folder::

    pip install ../.. fastapi uvicorn
    TOKEN=secret uvicorn app:app

In another terminal, start ``python`` and connect a client::

    import simpleio
    client = simpleio.Client("http://127.0.0.1:8000/messages", headers={"Authorization": "Bearer secret"})
    client.on("job")(lambda message: message.body.upper())
    client.connect()

Then try ``curl -X POST -H "Authorization: Bearer secret" http://127.0.0.1:8000/jobs/hello``.
"""

import os

from fastapi import FastAPI, HTTPException, Request

import simpleio

authenticate = simpleio.server.bearer_tokens({os.environ["TOKEN"]: "alice"})
server = simpleio.Server("sqlite:///jobs.db", authenticate=authenticate)
app = FastAPI()
app.add_route("/messages", server.asgi)


@server.on("add")
async def add(message):
    return sum(message.body)


@app.post("/jobs/{text}")
async def run_job(text: str, request: Request):
    if (user := authenticate(request)) is None:
        raise HTTPException(401)
    delivery = await server.asend(user, text, event="job", ttl=10)
    try:
        return {"result": await delivery}
    except simpleio.Expired:
        raise HTTPException(504, "no client answered in time") from None
    except simpleio.RemoteError as error:
        raise HTTPException(502, str(error)) from None
