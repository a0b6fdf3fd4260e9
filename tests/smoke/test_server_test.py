"""The URL level, on a real engine. A relay in front of it stands in for servers that are set up otherwise."""

import pytest
import torch
from transformers import AutoTokenizer

from examples.cpu_vllm import free_port
from servable_lora import ServableLoRA, verify
from tests.support import servers, tiny
from tests.support.adapters import Q_B, Folder, save_adapter
from tests.support.faults import without_peft

pytestmark = pytest.mark.slow


@pytest.fixture
def no_reference(monkeypatch):
    without_peft(monkeypatch)


def test_parity_with_peft_asks_for_no_prompt_log_probabilities(adapter, engine, relay, tmp_path):
    """In a batch with another client's request, they end a CPU server."""
    unprefixed = adapter.copy(tmp_path / "unprefixed").rename("base_model.model.", "")
    before = engine.adapters()
    sound, unapplied = verify([adapter.path, unprefixed.path], smoke=relay.url).adapters
    assert sound.verdict == "servable"
    assert sound.evidence == "parity"
    assert sound.target == "0.32.0"
    assert sound.findings == ()
    assert sound.smoke.parity.slope == pytest.approx(1, abs=1e-3)
    assert unapplied.verdict == "servable"
    assert unapplied.evidence == "effect"
    assert "PEFT did not apply 28 of the 28 tensors" in unapplied.findings[0].message
    assert engine.adapters() == before
    assert not any("prompt_logprobs" in body for _, body in relay.seen)
    assert all(body["cache_salt"] for route, body in relay.seen if route == "/v1/completions")


@pytest.mark.sweep
def test_lora_on_the_head_is_measured_on_generated_tokens(base, relay, tmp_path):
    """A GPU applies it to only one position of the prompt. The relay shows none of it there."""
    model = tiny.lora_model(base, target_modules=["lm_head"])
    tokenizer = AutoTokenizer.from_pretrained(base)
    tiny.trainer(model, tmp_path, [ServableLoRA()], tokenizer, learning_rate=0.1).train()
    relay.alter = lambda route, body: "prompt_logprobs" in body and body.update(model=str(base))
    report = Folder(tmp_path / "checkpoint-4").report(smoke=relay.url)
    assert report.verdict == "servable"
    assert report.evidence == "parity"
    assert report.smoke.parity.slope == pytest.approx(1, abs=1e-3)


@pytest.fixture
def left_over_head(base, engine, tmp_path):
    """The CPU build applies this to requests for the base model, until another adapter takes its place."""
    clean = tiny.log_probabilities(tiny.load(base))
    head = save_adapter(base, tmp_path / "head", target_modules=["lm_head"])
    engine.text_of("/v1/unload_lora_adapter", lora_name=engine.load(head.path))
    assert not torch.allclose(engine.log_probabilities(str(base)), clean, atol=1e-2)


@pytest.mark.sweep
@pytest.mark.usefixtures("left_over_head")
def test_what_an_earlier_adapter_left_is_not_taken_for_another_base_model(adapter, engine):
    report = adapter.report(smoke=engine.url)
    assert report.verdict == "servable", report.findings
    assert report.evidence == "parity"


@pytest.mark.sweep
def test_a_switched_off_copy_is_loaded_once_for_each_text(relay, tmp_path):
    """Without metrics, other clients' adapters could explain the other answers of the server's base model."""
    other_base = tiny.save_base(tmp_path / "other", initializer_range=0.16)
    adapter = save_adapter(other_base, tmp_path / "adapter")
    relay.alter = lambda route, body: route == "/metrics" and (404, "Not Found")
    assert adapter.outcome(smoke=relay.url) == ("unservable", "smoke-other-base")
    loads = [body for _, body in relay.seen if "lora_path" in body]
    assert len(loads) == 2  # for the probe's beginning, and for all of it


@pytest.mark.usefixtures("no_reference")
class TestWithoutAReference:
    def test_an_effect_is_all_that_is_claimed(self, adapter, relay, monkeypatch):
        relay.authorization = "Bearer hush"
        assert "refused the API key" in adapter.report(smoke=relay.url).findings[0].message
        monkeypatch.setenv("VLLM_API_KEY", "hush")
        report = adapter.report(smoke=relay.url)
        assert report.verdict == "servable"
        assert report.evidence == "effect"
        assert "was not compared with the trained model" in report.findings[0].message

    @pytest.mark.sweep
    def test_an_adapter_that_the_server_does_not_apply(self, adapter, base, relay):
        relay.alter = lambda route, body: route == "/v1/completions" and body.update(model=str(base))
        assert adapter.outcome(smoke=relay.url) == ("unservable", "smoke-no-effect")

    @pytest.mark.sweep
    @pytest.mark.usefixtures("left_over_head")
    def test_what_an_earlier_adapter_left_is_not_taken_for_an_effect(self, adapter, base, relay):
        relay.alter = lambda route, body: route == "/v1/completions" and body.update(model=str(base))
        assert adapter.outcome(smoke=relay.url) == ("unservable", "smoke-no-effect")

    @pytest.mark.sweep
    @pytest.mark.usefixtures("left_over_head")
    def test_nor_on_a_server_that_cannot_see_a_switched_off_copy(self, adapter, base, relay):
        def alter(route, body):
            if route == "/v1/completions":
                body["model"] = str(base)
            elif "lora_path" in body and body["lora_path"] != str(adapter.path):
                body["lora_path"] += "-is-not-mounted"

        relay.alter = alter
        assert adapter.outcome(smoke=relay.url) == ("inconclusive", "smoke-not-run")

    def test_a_broken_adapter_is_never_sent(self, adapter, relay):
        assert adapter.put({Q_B: torch.full((64, 7), torch.nan)}).outcome(smoke=relay.url) == (
            "unservable",
            "non-finite",
        )
        assert [route for route, _ in relay.seen] == ["/version"]

    def test_a_rank_that_this_server_rejects(self, base, engine, tmp_path):
        (finding,) = save_adapter(base, tmp_path, r=32).report(smoke=engine.url).findings
        assert finding.rule == "smoke-rejected"
        assert "--max-lora-rank 32" in finding.remedy

    @pytest.mark.parametrize(
        ("alter", "words"),
        [
            (lambda route, body: "lora_adapter" in route and (404, "Not Found"), "switched off"),
            (lambda route, body: "lora_path" in body and body.update(lora_path="/not/mounted"), "cannot see"),
            (lambda route, body: route == "/v1/models" and (502, "Bad Gateway"), "does not list"),
        ],
    )
    def test_the_server_s_faults_are_told_apart(self, adapter, relay, alter, words):
        relay.alter = alter
        report = adapter.report(smoke=relay.url)
        assert report.verdict == "inconclusive"
        assert words in report.findings[0].message

    @pytest.mark.parametrize("status", [400, 404, 408, 429, 502, 503, 504])
    def test_an_error_on_the_adapter_s_request_is_not_blamed_on_it(self, adapter, base, relay, status):
        relay.alter = lambda route, body: body.get("model", str(base)) != str(base) and (status, "busy")
        assert adapter.outcome(smoke=relay.url) == ("inconclusive", "smoke-not-run")

    @pytest.mark.parametrize(
        ("message", "rule"), [("Call to add_lora method failed: size mismatch", "rejected"), ("busy", "not-run")]
    )
    def test_older_versions_reject_an_adapter_with_status_400(self, adapter, relay, message, rule):
        relay.alter = lambda route, body: "lora_path" in body and (400, message)
        assert adapter.outcome(smoke=relay.url)[1:] == (f"smoke-{rule}",)

    @pytest.mark.parametrize("value", [14.2, -96.0, 0.0])
    def test_logits_or_processed_log_probabilities(self, adapter, base, value):
        with servers.serving(servers.slow_vllm(base, 0, value)) as url:
            report = adapter.report(smoke=url)
        assert report.verdict == "inconclusive"
        assert "--logprobs-mode" in report.findings[0].remedy

    def test_nor_is_a_server_that_has_died(self, adapter, relay):
        relay.alter = lambda route, body: (
            any("lora_path" in each for _, each in relay.seen) and (500, "EngineDeadError")
        )
        assert adapter.outcome(smoke=relay.url) == ("inconclusive", "smoke-not-run")

    def test_a_server_for_another_base(self, engine, tmp_path):
        report = save_adapter(tiny.save_base(tmp_path / "other"), tmp_path / "adapter").report(smoke=engine.url)
        assert report.verdict == "inconclusive"
        assert "another base" in report.findings[0].message

    def test_a_failed_request_still_unloads(self, adapter, base, engine, relay):
        relay.alter = lambda route, body: body.get("model", str(base)) != str(base) and (500, "oops")
        before = engine.adapters()
        assert adapter.outcome(smoke=relay.url) == ("unservable", "smoke-rejected")
        assert engine.adapters() == before

    def test_nobody_listening(self, adapter):
        assert adapter.outcome(smoke=f"http://127.0.0.1:{free_port()}") == ("inconclusive", "smoke-not-run")
