"""Users of a served API, and a webhook's receiver."""

import json
import secrets
import threading
from contextlib import contextmanager
from functools import partialmethod
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.api import CONFIG


class As:
    """Calls the API with this token."""

    def __init__(self, api, token, name=None):
        self.api, self.token, self.name = api, token, name

    def request(self, method, path, headers=None, **options):
        headers = {"Authorization": f"Bearer {self.token}"} | (headers or {})
        return self.api.http.request(method, path, headers=headers, **options)

    get = partialmethod(request, "GET")
    post = partialmethod(request, "POST")
    patch = partialmethod(request, "PATCH")
    delete = partialmethod(request, "DELETE")

    def submit(self, path="/v1/jobs", **changes):
        response = self.post(path, json=CONFIG | changes)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def sweep(self, **changes):
        grid = {"metric": "loss", "sampler": "grid", "parameters": {"seed": {"values": [1, 2]}}}
        data = CONFIG["data"] | {"validation_fraction": 0.1}
        return self.submit("/v1/sweeps", **{"sweep": grid, "data": data} | changes)


def add_user(api, role="member", name=None, **limits):
    name = name or f"{role}-{secrets.token_hex(4)}"
    response = api.http.post("/v1/users", json={"name": name, "role": role} | limits)
    assert response.status_code == 201, response.text
    return As(api, response.json()["token"], name)


class Post(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """Notes each request, and answers with the next of `statuses`, or 200. None never answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.statuses, self.closing = [], [], threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.server.posts.append(Post(self.path, dict(self.headers), body))
        if status is None:
            self.server.closing.wait()
            return
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def receive_webhooks():
    with Receiver() as receiver:
        thread = threading.Thread(target=receiver.serve_forever, args=[0.01])
        thread.start()
        try:
            yield receiver
        finally:
            receiver.closing.set()
            receiver.shutdown()
            thread.join()
