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
        """urllib would drop the request's body, and read the redirect's without a limit."""


class HttpClient:
    def __init__(self, url: str, key: str | None, key_variable: str = "VLLM_API_KEY") -> None:
        self._url, self._key, self._key_variable = url, key, key_variable
        local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None), _NoRedirects)

    def request(self, route: str, seconds: float, body: dict[str, Any]) -> bytes:
        """A POST if there is a body, and otherwise a GET."""
        headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        try:
            request = urllib.request.Request(self._url + route, json.dumps(body).encode() if body else None, headers)
            status, content = within(seconds, lambda: self._exchange(request, seconds))
        except (OSError, ValueError, http.client.HTTPException, DeadlineError) as error:
            reason = (
                "the key or the URL cannot be sent"
                if isinstance(error, ValueError)
                else getattr(error, "reason", error)
            )
            message = f"The request to the server failed ({self.without_key(str(reason))[:300]})."
            raise NotRunError(
                message, "Check its URL, and that it is running. If it is slow, set a longer timeout."
            ) from None
        if status in (401, 403):
            raise KeyRefusedError("The server refused the API key.", f"Put its key in {self._key_variable}.")
        if status >= 300:
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                reply = json.loads(content)
                message = reply.get("error_message") or reply.get("error", reply)["message"]
                raise HttpError(status, self.without_key(str(message))[:2000], from_api=True)
            raise HttpError(status, self.without_key(content.decode(errors="replace"))[:300], from_api=False)
        return content

    def without_key(self, text: str) -> str:
        """For text from the server, which goes into reports and manifests."""
        key = (self._key or "").strip()
        for spelling in {key, quote(key, safe=""), json.dumps(key)[1:-1], key.replace("/", "\\/")} - {""}:
            text = text.replace(spelling, "[key]")
        return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair

    def _exchange(self, request: urllib.request.Request, seconds: float) -> tuple[int, bytes]:
        deadline, content = time.monotonic() + seconds, bytearray()
        try:
            reply = self._opener.open(request, timeout=seconds)
        except urllib.error.HTTPError as error:
            reply = error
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
