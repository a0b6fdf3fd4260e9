"""Testing one adapter on a running server."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence

import msgspec

from servable_lora.artifacts.base_lookup import has_same_name
from servable_lora.artifacts.evidence import EvidenceLevel, Parity, Probe, Reference, SmokeResult
from servable_lora.comparison import parity
from servable_lora.comparison.server_stages import Report, compare_with_server
from servable_lora.comparison.trained import TrainedSide
from servable_lora.engines import registry
from servable_lora.engines.compared_model import ServedModel
from servable_lora.engines.diagnosis import LOAD_REQUEST, diagnose
from servable_lora.engines.server_client import REPEATABLE_TOKENS
from servable_lora.errors import HttpError, NotRunError
from servable_lora.rules import Check
from servable_lora.smoke.prober import VALUES, WITH_COPIES, NotFiniteError, Prober, may_be_changed, may_mix_up
from servable_lora.text import shell_command

BLIND_GAIN = 64.0  # for an adapter that shows no effect, where no reference says how weak it is
_SAMPLE = 32  # of the probe's tokens, enough to recognize an adapter that has been tested

_GET_A_REFERENCE = "Run this where PEFT can run the base model, or train with the callback, which records its output."
_NAN = SmokeResult("differs", "With the adapter, the server gives NaN.", "Serve it in bfloat16.", "effect")


class ServerTest(Prober):
    """Judges an adapter by the server's answers."""

    def run(self, check: Check, reference: Reference) -> SmokeResult:
        """Compare the adapter's effect with the trained model's, or without a probe see whether it has any."""
        probe = reference.probe
        try:
            if self.loaded_as:  # a refusal should come before any of the many requests
                self.loaded_as()
            elif self.server.is_shared:
                self.server.check_loading()

            if probe:
                result = self._parity(check, probe)
            else:
                self._check_base_by_name(check)
                result = self._effect(check, tuple(self.probe_ids()), reference.why_missing, _GET_A_REFERENCE)
            if self.server.is_shared:
                result = self._with_activation(check, result)
            return result
        except NotFiniteError:
            return _NAN
        except HttpError as error:
            if error.status != 500 or not error.from_api:  # which is how the engine rejects an adapter
                raise NotRunError(f"The server answered {error.status} ({error}).", "Try again later.") from None
            if not check.adapter.heads:  # it may have died instead
                ids = probe.token_ids[:REPEATABLE_TOKENS] if probe else (1, 2, 3)
                self._ask_base(check, ids)
            elif not self.server.is_healthy():
                raise NotRunError(f"The server has stopped ({error}).", "See its log.") from None
            return rejection(check, str(error), "effect")

    def with_all_stages(self, check: Check, reference: Reference, report: Report | None = None) -> SmokeResult:
        """Run the parity test, and then compare in the other stages too."""
        try:
            tested = self.run(check, reference)
        except NotRunError as error:
            if not reference.is_thorough:
                raise
            tested = SmokeResult("not-run", error.detail, error.remedy)

        @contextlib.contextmanager
        def adapter() -> Iterator[ServedModel]:
            with self.loaded(check) as name:
                yield self.server.served_model(name, self._name)

        trained = TrainedSide(check, reference)
        base_model = self.server.served_model(self._name, self._name)
        if tested.outcome in ("rejected", "not-run") and not reference.is_thorough:
            return tested
        may_be_asked = tested.outcome != "rejected" and tested is not _NAN
        return compare_with_server(trained, base_model, adapter if may_be_asked else None, tested, report)

    def answers_alike(self, check: Check, name: str) -> bool:
        """Whether `name` answers as the adapter did in the test that it has just passed."""
        ids, passed = self._last
        base = self._base(check, ids)
        if check.task.kind == "generate":
            ids = ids[: _SAMPLE + 1]
            base = base[:_SAMPLE]
            passed = passed[:_SAMPLE]

        smoke = check.evidence.smoke
        if smoke and smoke.parity:
            noise = smoke.parity.floor
        else:
            noise = parity.distance(base, self._ask_base(check, ids))

        values = self._ask(check, name, ids)
        allowed = 3 * noise + 0.05 * parity.distance(passed, base)
        return len(values) == len(passed) and parity.distance(values, passed) <= allowed

    def _with_activation(self, check: Check, result: SmokeResult) -> SmokeResult:
        """Check that a request that sets nothing gets the activation of training.

        A running server does not show its --pooler-config, so it has to be asked.
        """
        task = check.task
        if result.outcome != "passed" or task.kind == "other":
            return result
        if not (task.raw_scores or task.pooling):
            return result

        wanted = task.pooling is not None and task.pooling.normalized
        with self.loaded(check) as name:
            ids, _ = self._last
            ask = functools.partial(self.server.pooled, name, task.kind, [ids[:REPEATABLE_TOKENS]])
            usual = ask(activation=None)[0]
            right = ask(activation=wanted)[0]
            wrong = ask(activation=not wanted)[0]
        if parity.distance(usual, right) <= parity.distance(usual, wrong):
            return result
        return msgspec.structs.replace(
            result,
            outcome="differs",
            detail=f"For a request without use_activation, the server gives other {VALUES[task.kind]} than training.",
            remedy=f'Start the server with "use_activation": {str(wanted).lower()} in --pooler-config.',
        )

    def is_loaded_as(self, check: Check, name: str) -> bool:
        """Whether `name` has these very weights. It is asked first, since a load can make the server reread it."""
        ids = tuple(self.probe_ids()[:REPEATABLE_TOKENS])
        live = self._ask(check, name, ids)
        again = self._ask(check, name, ids)
        try:
            values = self._adapted(check, ids, 1.0)
        except NotFiniteError:
            return False

        if len(values) != len(live):
            return False
        noise = parity.distance(live, again)
        return parity.distance(values, live) <= 3 * noise + 1e-4

    def queue_behind(self, check: Check, name: str) -> None:
        """Send a short request. When it returns, the server has begun all earlier requests for `name`."""
        ids = self._last[0] or tuple(self.probe_ids())
        self._ask(check, name, ids[:2])

    def _parity(self, check: Check, probe: Probe) -> SmokeResult:
        lacks_base = self.scratch is None or _only_head_was_trained(check, probe)
        if check.adapter.heads and lacks_base:
            return self._without_base(check, probe, None)
        if self.server.is_shared and probe.task == "generate":
            measured = self._exact_on_sample(check, probe)
            if measured:
                return SmokeResult("passed", evidence="parity", parity=measured)

        base, is_sure = self.base_beside(check, probe)
        if not is_sure:
            return self._without_base(check, probe, base)

        result = self._compare(check, probe, base)
        shows_parity = result.outcome == "passed" and result.evidence == "parity"
        if shows_parity or not may_be_changed(base, probe):
            return result
        stand_in = self._switched_off(check, probe.token_ids)
        if stand_in and stand_in != base:
            return self._compare(check, probe, stand_in)
        if not stand_in and may_mix_up(check):
            return self._as_trained(check, probe) or result
        return result

    def _as_trained(self, check: Check, probe: Probe) -> SmokeResult | None:
        """Pass the adapter if its own answer is the trained model's, up to rounding. The base model is not asked."""
        measured = self._measure_from(check, probe, probe.base)
        if measured and _may_be_rounding(measured, probe) and parity.agrees(measured):
            return SmokeResult("passed", evidence="parity", parity=measured)
        return None

    def _measure_from(self, check: Check, probe: Probe, start: Sequence[float]) -> Parity | None:
        """Measure parity with `start` as the base model's answer on both sides. None if the lengths differ."""
        served = self._adapted(check, probe.token_ids, 1.0)
        if len(served) != len(probe.base):
            return None
        return parity.measure((start, probe.trained), (start, served), 1.0)

    def _exact_on_sample(self, check: Check, probe: Probe) -> Parity | None:
        """Return the parity on the probe's beginning, if that is exact enough to pass.

        In float32 the beginning can settle it, for a fifteenth of the work. That saves minutes on a CPU.
        """
        if parity.is_quantized(check):
            return None

        ids = probe.token_ids[: _SAMPLE + 1]
        reference_base = probe.base[:_SAMPLE]
        reference_trained = probe.trained[:_SAMPLE]
        base = self._stand_in_for_base(check, ids) or self._base(check, ids)
        if parity.distance(base, reference_base) >= parity.EXACT_FLOOR:
            return None

        served = self._adapted(check, ids, 1.0)
        measured = parity.measure((reference_base, reference_trained), (base, served), 1.0)
        if measured.residual < 0.01 * measured.signal and parity.is_clear(measured):
            return measured
        return None

    def _without_base(self, check: Check, probe: Probe, doubtful_base: list[float] | None) -> SmokeResult:
        """Judge the adapter where the base model's answers cannot be had or trusted.

        The server's rounding noise is then not known.
        """
        start: Sequence[float] = probe.base
        if _only_head_was_trained(check, probe):  # the whole of each score is then its effect
            start = [0.0] * len(probe.base)
        measured = self._measure_from(check, probe, start)
        if measured and parity.agrees(measured):
            return SmokeResult("passed", evidence="parity", parity=measured)

        is_near = measured is not None and _may_be_rounding(measured, probe)
        values = VALUES[probe.task]
        usual = None
        if doubtful_base:
            usual = self._compare(check, probe, doubtful_base)
        if usual and usual.outcome == "passed":
            is_credible = is_near or usual.evidence == "parity" or parity.is_quantized(check)
            if is_credible:
                return usual
        if is_near:
            raise NotRunError(f"Its {values} differ from training's by what may be rounding.", WITH_COPIES)
        if usual and usual.outcome != "passed":
            return usual
        detail = f"On the server, the adapter gives other {values} than in training."
        return SmokeResult("differs", detail, check.engine.advice.find_cause, "parity")

    def _compare(self, check: Check, probe: Probe, base: list[float]) -> SmokeResult:
        """Compare the server's base model with training's, and then the adapter's effect on the two."""
        quantized = parity.is_quantized(check)
        is_exact = self.in_float32 and probe.dtype == "float32"
        allowed_gap = parity.FLOAT32_FLOOR if is_exact else parity.HALF_FLOOR
        if len(base) != len(probe.base):
            detail = "The server's answers have another number of values than the trained model's."
            return SmokeResult("differs", detail, "Check the server's --pooler-config.", "parity")

        gap = parity.distance(base, probe.base) / parity.unit(probe)
        values = VALUES[probe.task]
        if quantized and gap > parity.HALF_FLOOR:
            self._check_base_by_name(check)
        elif not quantized and gap > allowed_gap:
            left_out = "LoRA" if check.adapter.heads else "an adapter"
            detail = f"The server has other base weights: without {left_out}, its {values} differ by {gap:.2g}."
            return SmokeResult("other-base", detail, parity.SERVE_TRAINED_BASE, "parity")

        served, measured = self._measure(check, probe, base)
        gap_note = ""
        if quantized:
            gap_note = f"Quantization changes the base model's {values} by {gap:.2g}."
        if parity.is_clear(measured) and parity.agrees(measured):
            if quantized:
                return SmokeResult("passed", gap_note, "Evaluate the served model.", "parity", measured)
            return SmokeResult("passed", evidence="parity", parity=measured)

        advice = check.engine.advice
        if parity.is_clear(measured) or _is_far_off(measured):
            if parity.distance(served, base) > 0.02 * measured.signal:
                what = f"changes the output in another way than in training ({measured.in_words()})"
                detail = f"On the server, the adapter {what}."
                return SmokeResult("differs", detail, advice.find_cause, "parity", measured)
            detail = f"On the server, the adapter has no effect ({measured.in_words()})."
            return SmokeResult("no-effect", detail, advice.find_cause, "parity", measured)

        why = f"the effect is too close to the rounding noise ({measured.in_words()})"
        return self._effect(check, probe.token_ids, why, gap_note or advice.test_in_float32, measured)

    def _measure(self, check: Check, probe: Probe, base: list[float]) -> tuple[list[float], Parity]:
        """Return the server's answer with the adapter, and its parity. A weak adapter is tried again, amplified."""
        served = self._adapted(check, probe.token_ids, 1.0)
        measured = parity.measure((probe.base, probe.trained), (base, served), 1.0)
        if not parity.is_clear(measured) and probe.amplified:
            with contextlib.suppress(NotRunError, NotFiniteError):  # a server elsewhere cannot see the copy
                served = self._adapted(check, probe.token_ids, probe.gain)
                measured = parity.measure((probe.base, probe.amplified), (base, served), probe.gain)
        return served, measured

    def _effect(
        self, check: Check, ids: tuple[int, ...], why: str, remedy: str, measured: Parity | None = None
    ) -> SmokeResult:
        """Test only whether the adapter changes the output. `why` says why it is not compared with training."""

        @functools.cache
        def noise(text: tuple[int, ...]) -> float:
            return parity.distance(self._base(check, text), self._ask_base(check, text))

        first = ids
        if self.server.is_shared:
            first = ids[:REPEATABLE_TOKENS]
        attempts = [(first, 1.0), (ids, 1.0)]
        if self.scratch or noise(first) > 1e-4:  # without copies, the attempt says why there is no result
            attempts.append((ids, BLIND_GAIN))

        for text, gain in dict.fromkeys(attempts):
            least = max(3 * noise(text), 1e-4)
            served = self._adapted(check, text, gain)
            change = parity.distance(served, self._base(check, text))
            if change > least:
                stand_in = self._switched_off(check, text) or self._base_after_adapter(check, text)
                if stand_in and parity.distance(served, stand_in) <= least:
                    continue
                detail = f"The adapter changes the server's output, but was not compared with the trained model: {why}."
                return SmokeResult("passed", detail, remedy, "effect", measured)
        detail = "On the server, the adapter has no effect."
        return SmokeResult("no-effect", detail, check.engine.advice.find_cause, "effect", measured)

    def _check_base_by_name(self, check: Check) -> None:
        """Check the name of the server's base model, for when its log-probabilities cannot show that it is right."""
        assert check.base is not None
        if not has_same_name(check.base.id, self._root):
            raise NotRunError(
                f"The server runs {self._root}, and the adapter is for another base model, {check.base.id}.",
                "Use a server for that model. If the two are the same, pass the server's with --base.",
            )


def rejection(check: Check, error: str, evidence: EvidenceLevel) -> SmokeResult:
    """Return the result for an adapter on which the engine failed with this error, or the environment did."""
    known = registry.find(check.engine.key).known_errors
    causes = diagnose(known, error.encode(errors="replace"), step=LOAD_REQUEST).causes
    remedy = "The server's log has the traceback."
    if causes:
        cause = causes[0]
        if cause.fault == "environment":
            return SmokeResult("not-run", cause.cause, cause.remedy)
        remedy = f"{cause.cause} {cause.remedy}"
        if cause.needs_lora_flags:
            flags = registry.launcher_for(check.engine).required_flags([check])
            remedy += f" This adapter needs {shell_command(flags)}."

    error = error.replace(str(check.folder.absolute()), check.folder.name)
    error = re.sub(r"\{.{80,}?\}", "{...}", error)[:300].rstrip(". ")
    return SmokeResult("rejected", f"{check.engine.name} rejected the adapter: {error}.", remedy, evidence)


def _only_head_was_trained(check: Check, probe: Probe) -> bool:
    """Whether LoRA did nothing in the trained model either. Zeros in the files may also be weights that were lost."""
    effect = parity.distance(probe.trained, probe.base) / parity.unit(probe)
    return check.adapter.has_zero_update and effect < parity.EXACT_FLOOR


def _may_be_rounding(measured: Parity, probe: Probe) -> bool:
    """Whether the difference from the trained model is no more than 16-bit types can cause."""
    return measured.residual / parity.unit(probe) <= parity.HALF_FLOOR


def _is_far_off(measured: Parity) -> bool:
    """Whether the slope is more wrong than rounding can make it, even if the effect is too weak to be confirmed."""
    return measured.signal > 3 * measured.floor and abs(measured.slope - 1) > 0.4
