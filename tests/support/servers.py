"""Servers on 127.0.0.1 that misbehave."""

import contextlib
import itertools
import json
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextlib.contextmanager
def serving(answer):
    """`answer(handler, done)` writes the reply. `done` is set when the test has ended. Gives the URL."""
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            with contextlib.suppress(ConnectionError):
                answer(self, done)

        do_POST = do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(64)  # a probe opens more connections at once than the default allows
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            done.set()
            server.shutdown()


def reply(handler, status, content):
    handler.send_response(status)
    handler.end_headers()
    handler.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())


def pass_on(handler, engine):
    try:
        reply(handler, 200, engine.text_of(handler.path, **handler.body).encode())
    except urllib.error.HTTPError as error:
        reply(handler, error.code, error.read())


@contextlib.contextmanager
def relaying(*engines):
    """It takes turns between the engines.

    `relay.alter(route, body)` may change the body, or return a status and a message in place of the engine's.
    `relay.edit(route, text)` gives the text of a reply.
    """
    relay = SimpleNamespace(seen=[], authorization=None)
    turns = itertools.cycle(engines)
    relay.alter = lambda route, body: None
    relay.edit = lambda route, text: text

    def answer(handler, done):
        route = handler.path
        body = handler.body
        relay.seen.append((route, body))
        try:
            if route.startswith("/v1") and handler.headers["Authorization"] != relay.authorization:
                reply(handler, 401, {"error": "Unauthorized"})
            elif refusal := relay.alter(route, body):
                reply(handler, refusal[0], {"error": {"message": refusal[1]}})
            else:
                reply(handler, 200, relay.edit(route, next(turns).text_of(route, **body)).encode())
        except urllib.error.HTTPError as error:
            reply(handler, error.code, error.read())

    with serving(answer) as url:
        relay.url = f"{url}/v1"
        yield relay


def slow_vllm(base, seconds, value=-1):
    """It answers each completion in that time, and only for one token, so a smoke test needs hundreds."""

    def answer(handler, done):
        if "prompt_logprobs" in handler.body:
            return reply(handler, 400, {"error": {"message": "prompt_logprobs are unsupported"}})
        time.sleep(seconds * (handler.path == "/v1/completions"))
        replies = {
            "/version": {"version": "0.32.0"},
            "/v1/models": {"data": [{"id": str(base)}]},
            "/tokenize": {"tokens": list(range(3, 131))},
        }
        return reply(handler, 200, replies.get(handler.path, {"choices": [{"logprobs": {"token_logprobs": [value]}}]}))

    return answer


@contextlib.contextmanager
def traffic(engine, *requests):
    """A client for each model and number of tokens, which never pauses. A failed request fails the test."""
    done = threading.Event()
    answers = {request: [] for request in requests}

    def client(request):
        while not done.is_set():
            answers[request].append(engine.generate(*request)[0])

    with ThreadPoolExecutor(len(requests)) as pool:
        clients = [pool.submit(client, request) for request in requests]
        try:
            yield answers
        finally:
            done.set()
        for each in clients:
            each.result()
