"""The HTTP client for every request to a server. Each has a total deadline and a size limit."""

import contextlib
import http.client
import json
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, urlsplit

from servable_lora.errors import HttpError, KeyRefusedError, NotRunError
from servable_lora.storage.deadlines import DeadlineError, within

MAX_REPLY_BYTES = 16 << 20


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        """Follow no redirect. urllib would drop the request's body, and read the redirect's body without a limit."""


class HttpClient:
    def __init__(self, url: str, key: str | None, key_variable: str) -> None:
        self._url = url
        self._key = (key or "").strip()  # a file from Windows leaves a carriage return in it
        self._key_variable = key_variable

        is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        proxies: dict[str, str] | None = {} if is_local else None  # with None, urllib takes them from the environment
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies), _NoRedirects)

    def request(self, route: str, seconds: float, body: dict[str, Any]) -> bytes:
        """Send a POST if there is a body, and otherwise a GET. Return the content of the reply."""
        headers = {"Content-Type": "application/json"}
        if not (self._key.isascii() and self._key.isprintable()):
            raise NotRunError(
                f"The key in {self._key_variable} has a line break or another character that cannot be sent.",
                "Set that variable to the key alone.",
            )
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"

        try:
            data = json.dumps(body).encode() if body else None
            request = urllib.request.Request(self._url + route, data, headers)
            status, content = within(seconds, lambda: self._exchange(request, seconds))
        except (OSError, ValueError, http.client.HTTPException, DeadlineError) as error:
            raise self._request_failed(error) from None

        if status in (401, 403):
            raise KeyRefusedError("The server refused the API key.", f"Put its key in {self._key_variable}.")
        if status >= 300:
            raise self._http_error(status, content)
        return content

    def without_key(self, text: str) -> str:
        """Hide the API key in text from the server, which goes into reports and manifests."""
        key = self._key
        if key:
            spellings = {key, quote(key, safe=""), json.dumps(key)[1:-1], key.replace("/", "\\/")}
            for spelling in spellings:
                text = text.replace(spelling, "[key]")
        return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair

    def _request_failed(self, error: Exception) -> NotRunError:
        if isinstance(error, ValueError):
            reason = "the URL cannot be sent"
        else:
            reason = str(getattr(error, "reason", error))
        message = f"The request to the server failed ({self.without_key(reason)[:300]})."
        return NotRunError(message, "Check its URL, and that it is running. If it is slow, set a longer timeout.")

    def _http_error(self, status: int, content: bytes) -> HttpError:
        """Return an error with the API's own message, or with the start of the content if it holds no such message."""
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            reply = json.loads(content)
            message = reply.get("error_message") or reply.get("error", reply)["message"]
            return HttpError(status, self.without_key(str(message))[:2000], from_api=True)
        return HttpError(status, self.without_key(content.decode(errors="replace"))[:300], from_api=False)

    def _exchange(self, request: urllib.request.Request, seconds: float) -> tuple[int, bytes]:
        deadline = time.monotonic() + seconds
        try:
            reply = self._opener.open(request, timeout=seconds)
        except urllib.error.HTTPError as error:
            reply = error

        content = bytearray()
        with reply:
            while block := reply.read1(1 << 16):
                content += block
                if len(content) > MAX_REPLY_BYTES:
                    raise OSError(f"its reply is larger than {MAX_REPLY_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise DeadlineError(seconds)
            if reply.length:
                raise OSError("its reply was cut off")
            return reply.status, bytes(content)
