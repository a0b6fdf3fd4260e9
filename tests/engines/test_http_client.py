"""Servers that misbehave. None may cause a traceback, an endless wait or a verdict on the adapter."""

import pytest

from servable_lora import Smoke
from servable_lora.engines.http_client import HttpClient
from servable_lora.engines.vllm.client import VllmClient
from servable_lora.errors import NotRunError
from tests.support.faults import without_peft
from tests.support.servers import reply, serving, slow_vllm


def cut_off(handler, done):
    handler.wfile.write(b"HTTP/1.1 500 Oops\r\nContent-Length: 999\r\n\r\n{")


def cut_off_in_chunks(handler, done):
    handler.wfile.write(b"HTTP/1.1 500 Oops\r\nTransfer-Encoding: chunked\r\n\r\nff\r\n{")


def endless(status):
    def answer(handler, done):
        handler.wfile.write(f"HTTP/1.1 {status} Well\r\nLocation: /version\r\n\r\n".encode())
        for _ in range(200):
            handler.wfile.write(bytes(1 << 20))
        answer.was_read = True

    return answer


def dripping(start):
    def answer(handler, done):
        handler.wfile.write(start)
        for _ in range(100):
            if done.wait(0.1):
                return
            handler.wfile.write(b" ")
        answer.was_read = True

    return answer


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (cut_off, "cut off"),
        (cut_off_in_chunks, "IncompleteRead"),
        *((endless(status), "larger than 16 MiB") for status in (200, 302, 500)),
        (dripping(b"HTTP/1.1 200 OK\r\n\r\n"), "no answer within"),
        (dripping(b"HTTP/1.1 200 OK\r\nHeader:"), "no answer within"),
        (lambda handler, done: reply(handler, 200, b"[" * 100_000), "does not answer as vLLM"),
    ],
)
def test_a_bad_reply(adapter, answer, words):
    with serving(answer) as url:
        report = adapter.report(smoke=Smoke(url, timeout=0.5 if "within" in words else 60))
    assert report.verdict == "inconclusive"
    assert getattr(answer, "was_read", False) is False
    assert words in report.findings[0].message


def test_the_timeout_is_for_all_of_an_adapter_s_requests(adapter, base, monkeypatch):
    without_peft(monkeypatch)
    requests = []
    slow = slow_vllm(base, 0.05)
    with serving(lambda handler, done: (requests.append(handler.path), slow(handler, done))) as url:
        assert adapter.outcome(smoke=Smoke(url, timeout=0.5)) == ("inconclusive", "smoke-not-run")
    assert requests.count("/v1/completions") <= 8 * 12  # eight at a time


@pytest.mark.parametrize("route", ["/version", "/v1/models", "/tokenize", "/v1/completions", "/v1/load_lora_adapter"])
@pytest.mark.parametrize("form", ["json", "text", "status line", "success"])
@pytest.mark.slow
def test_an_echoed_key_reaches_no_report(adapter, base, monkeypatch, route, form):
    without_peft(monkeypatch)
    monkeypatch.setenv("VLLM_API_KEY", key := "sk-se/cret")

    def answer(handler, done):
        echo = f"{'.' * 283} {handler.headers['Authorization']}"[0 if form == "text" else 284 :]
        if handler.path != route:
            slow_vllm(base, 0)(handler, done) if "prompt_logprobs" not in handler.body else with_prompt(handler)
        elif form == "status line":
            handler.wfile.write(f"{echo}\r\n\r\n".encode())
        elif form == "success":
            reply(handler, 200, {"version": echo, "data": [{"id": "a", "root": echo}]})
        else:
            reply(handler, 500, {"error": {"message": echo}} if form == "json" else echo.encode())

    def with_prompt(handler):
        positions = [{str(token): {"logprob": -1}} for token in handler.body["prompt"]]
        reply(handler, 200, {"choices": [{"prompt_logprobs": positions}]})

    with serving(answer) as url:
        report = adapter.report(smoke=url)
    assert report.verdict != "servable"
    assert key[:5] not in repr(report)


@pytest.mark.parametrize("key", ["secret\r", " secret\r\n"])
def test_white_space_around_a_key_is_not_a_part_of_it(key):
    with serving(lambda handler, _: reply(handler, 200, handler.headers["Authorization"].encode())) as url:
        assert HttpClient(url, key, "KEY").request("/", 5, {}) == b"Bearer secret"


def test_a_key_that_cannot_be_sent_is_named_and_not_shown():
    with pytest.raises(NotRunError, match="The key in MY_KEY has a line break") as error:
        HttpClient("http://127.0.0.1:1", "sec\nret", "MY_KEY").request("/", 5, {})
    assert "ret" not in str(error.value)


@pytest.mark.parametrize("fault", [cut_off, cut_off_in_chunks, endless(200)])
def test_metrics_that_cannot_be_read_count_as_none(fault):
    with serving(fault) as url:
        assert VllmClient(url, None, lambda: 5, is_shared=True).activity() is None
