"""Servers on 127.0.0.1 that misbehave."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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
