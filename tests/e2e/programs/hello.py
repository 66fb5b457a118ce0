"""A page that names its worker, for uvicorn (`hello:asgi`) and gunicorn (`hello:wsgi`)."""

import os


def page():
    return b"%10d\n" % os.getpid()


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        headers = [(b"content-length", b"11")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": page()})


def wsgi(environment, start_response):
    start_response("200 OK", [("Content-Length", "11")])
    return [page()]
