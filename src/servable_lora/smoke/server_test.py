"""Testing one adapter on a running server."""

import contextlib
import functools
import re

import msgspec

from servable_lora.artifacts.base_lookup import has_same_name
from servable_lora.artifacts.evidence import Evidence, Parity, Probe, SmokeResult
from servable_lora.engines.diagnosis import diagnose
from servable_lora.engines.protocol import REPEATABLE_TOKENS, Check, Engine
from servable_lora.errors import HttpError, NotRunError
from servable_lora.formats.chat_templates import QUESTION
from servable_lora.rules.conventions import key_of
from servable_lora.smoke import parity
from servable_lora.smoke.prober import VALUES, WITH_COPIES, NotFiniteError, Prober
from servable_lora.text import shell_command

BLIND_GAIN = 64.0  # for an adapter that shows no effect, where no reference says how weak it is
_SAMPLE = 32  # of the probe's tokens, enough to recognize an adapter that has been tested

_LOOK = "Run `servable-lora verify --smoke loader` to see which modules are used, and check the server's flags."
_GET_A_REFERENCE = "Run this where PEFT can run the base model, or train with the callback, which records its output."


class ServerTest(Prober):
    """What the answers say of the adapter."""

    def run(self, check: Check, reference: Probe | str) -> SmokeResult:
        """`reference` is the trained model's output, or why there is none."""
        try:
            if isinstance(reference, Probe):
                result = self._parity(check, reference)
            else:
                self._check_base_by_name(check)
                result = self._effect(check, tuple(self.probe_ids()), reference, _GET_A_REFERENCE)
            result = self._with_text_ids(check, result)
            return self._with_activation(check, result) if self.server.is_shared else result
        except NotFiniteError:
            return SmokeResult("differs", "With the adapter, the server gives NaN.", "Serve it in bfloat16.", "effect")
        except HttpError as error:
            if error.status != 500 or not error.from_api:  # which is how the engine rejects an adapter
                raise NotRunError(f"The server answered {error.status} ({error}).", "Try again later.") from None
            if not check.adapter.heads:  # it may have died instead
                self._ask_base(check, reference.token_ids if isinstance(reference, Probe) else (1, 2, 3))
            elif not self.server.is_healthy():
                raise NotRunError(f"The server has stopped ({error}).", "See its log.") from None
            return rejection(check, str(error), "effect")

    def answers_alike(self, check: Check, name: str) -> bool:
        """Whether `name` answers as the adapter did in the test that it has just passed."""
        ids, passed = self._last
        base, found = self._base(check, ids), check.smoke and check.smoke.parity
        if check.task.kind == "generate":
            ids, base, passed = ids[: _SAMPLE + 1], base[:_SAMPLE], passed[:_SAMPLE]
        noise = found.floor if found else parity.distance(base, self._ask_base(check, ids))
        values, allowed = self._ask(check, name, ids), 3 * noise + 0.05 * parity.distance(passed, base)
        return len(values) == len(passed) and parity.distance(values, passed) <= allowed

    def _with_text_ids(self, check: Check, result: SmokeResult) -> SmokeResult:
        """For an embedding model whose written tokenizer puts each text into the chat template."""
        trained = check.prompt.text_ids if check.prompt and result.outcome == "passed" else None
        if trained is None or tuple(self.server.tokenize(self._name, QUESTION["content"])) == trained:
            return result
        return msgspec.structs.replace(
            result,
            outcome="other-prompt",
            detail="Training put each text into the chat template, and the server does not do that with `input`.",
            remedy="Start the server with the --tokenizer that `servable-lora verify` prints.",
        )

    def _with_activation(self, check: Check, result: SmokeResult) -> SmokeResult:
        """A running server does not show its --pooler-config, so ask what it does with a request that sets nothing."""
        task = check.task
        if result.outcome != "passed" or task.kind == "other" or not (task.raw_scores or task.pooling):
            return result
        wanted = task.pooling is not None and task.pooling.normalized
        with self.loaded(check) as name:
            ask = functools.partial(self.server.pooled, name, task.kind, [self._last[0][:REPEATABLE_TOKENS]])
            usual, right, wrong = (ask(activation=setting)[0] for setting in (None, wanted, not wanted))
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
        live, again = self._ask(check, name, ids), self._ask(check, name, ids)
        try:
            values = self._adapted(check, ids, 1.0)
        except NotFiniteError:
            return False
        return len(values) == len(live) and parity.distance(values, live) <= 3 * parity.distance(live, again) + 1e-4

    def queue_behind(self, check: Check, name: str) -> None:
        """A short request. When it returns, the server has begun all earlier requests for `name`."""
        self._ask(check, name, self._last[0][:2])

    def _parity(self, check: Check, probe: Probe) -> SmokeResult:
        if check.adapter.heads and (self.scratch is None or check.adapter.has_zero_update):
            return self._without_base(check, probe, None)
        if self.server.is_shared and probe.task == "generate" and (found := self._exact_on_sample(check, probe)):
            return SmokeResult("passed", evidence="parity", parity=found)
        base, is_sure = self.base_beside(check, probe)
        return self._compare(check, probe, base) if is_sure else self._without_base(check, probe, base)

    def _exact_on_sample(self, check: Check, probe: Probe) -> Parity | None:
        """In float32 the probe's beginning can settle it, for a fifteenth of the work. That spares a CPU minutes."""
        ids, trained = probe.token_ids[: _SAMPLE + 1], (probe.base[:_SAMPLE], probe.trained[:_SAMPLE])
        if is_quantized(check) or parity.distance(base := self._base(check, ids), trained[0]) >= parity.EXACT_FLOOR:
            return None
        found = parity.measure(trained, (base, self._adapted(check, ids, 1.0)), 1.0)
        return found if found.residual < 0.01 * found.signal and parity.is_clear(found) else None

    def _without_base(self, check: Check, probe: Probe, doubtful_base: list[float] | None) -> SmokeResult:
        """Where the base model's answers cannot be had or trusted, the server's rounding noise is not known."""
        served, values = self._adapted(check, probe.token_ids, 1.0), VALUES[probe.task]
        is_near = False
        if len(served) == len(probe.base):
            # If only a head was trained, the whole of each score is its effect.
            start = [0.0] * len(served) if check.adapter.has_zero_update else probe.base
            if parity.agrees(found := parity.measure((start, probe.trained), (start, served), 1.0)):
                return SmokeResult("passed", evidence="parity", parity=found)
            is_near = found.residual / parity.unit(probe) <= parity.HALF_FLOOR
        usual = self._compare(check, probe, doubtful_base) if doubtful_base else None
        if usual and usual.outcome == "passed" and (is_near or usual.evidence == "parity" or is_quantized(check)):
            return usual
        if is_near:
            raise NotRunError(f"Its {values} differ from training's by what may be rounding.", WITH_COPIES)
        if usual and usual.outcome != "passed":
            return usual
        return SmokeResult(
            "differs", f"On the server, the adapter gives other {values} than in training.", _LOOK, "parity"
        )

    def _compare(self, check: Check, probe: Probe, base: list[float]) -> SmokeResult:
        ids = probe.token_ids
        quantized = is_quantized(check)
        exact = self.in_float32 and probe.dtype == "float32"
        if len(base) != len(probe.base):
            detail = "The server's answers have another number of values than the trained model's."
            return SmokeResult("differs", detail, "Check the server's --pooler-config.", "parity")
        gap, values = parity.distance(base, probe.base) / parity.unit(probe), VALUES[probe.task]
        if quantized and gap > parity.HALF_FLOOR:
            self._check_base_by_name(check)
        elif not quantized and gap > (parity.FLOAT32_FLOOR if exact else parity.HALF_FLOOR):
            return SmokeResult(
                "other-base",
                f"The server has other base weights: without {'LoRA' if check.adapter.heads else 'an adapter'}, its "
                f"{values} differ by {gap:.2g}.",
                "Serve the model, and the revision, that the adapter was trained on.",
                "parity",
            )

        served = self._adapted(check, ids, 1.0)
        found = parity.measure((probe.base, probe.trained), (base, served), 1.0)
        if not parity.is_clear(found) and probe.amplified:
            with contextlib.suppress(NotRunError, NotFiniteError):  # a server elsewhere cannot see the copy
                served = self._adapted(check, ids, probe.gain)
                found = parity.measure((probe.base, probe.amplified), (base, served), probe.gain)
        gap_note = f"Quantization changes the base model's {values} by {gap:.2g}." if quantized else ""
        if parity.is_clear(found) and parity.agrees(found):
            return SmokeResult("passed", gap_note, "Evaluate the served model." if quantized else "", "parity", found)
        if parity.is_clear(found) or _is_far_off(found):
            moved = parity.distance(served, base) > 0.02 * found.signal
            what = "changes the output in another way than in training" if moved else "has no effect"
            detail = f"On the server, the adapter {what} ({found.in_words()})."
            return SmokeResult("differs" if moved else "no-effect", detail, _LOOK, "parity", found)
        why = f"the effect is too close to the rounding noise ({found.in_words()})"
        return self._effect(
            check, ids, why, gap_note or "Test it on a CPU build of vLLM, which can run LoRA in float32.", found
        )

    def _effect(
        self, check: Check, ids: tuple[int, ...], why: str, remedy: str, found: Parity | None = None
    ) -> SmokeResult:
        @functools.cache
        def noise(text: tuple[int, ...]) -> float:
            return parity.distance(self._base(check, text), self._ask_base(check, text))

        first = ids[:REPEATABLE_TOKENS] if self.server.is_shared else ids
        may_amplify = self.scratch or noise(first) > 1e-4  # without copies, the attempt says why there is no result
        for text, gain in dict.fromkeys([(first, 1.0), (ids, 1.0), *[(ids, BLIND_GAIN)] * bool(may_amplify)]):
            least = max(3 * noise(text), 1e-4)
            if parity.distance(self._adapted(check, text, gain), self._base(check, text)) > least:
                detail = f"The adapter changes the server's output, but was not compared with the trained model: {why}."
                return SmokeResult("passed", detail, remedy, "effect", found)
        return SmokeResult("no-effect", "On the server, the adapter has no effect.", _LOOK, "effect", found)

    def _check_base_by_name(self, check: Check) -> None:
        """Where the log-probabilities cannot show that the server has the right base model, its name must."""
        assert check.base is not None
        if not has_same_name(check.base.id, self._root):
            raise NotRunError(
                f"The server runs {self._root}, and the adapter is for another base model, {check.base.id}.",
                "Use a server for that model. If the two are the same, pass the server's with --base.",
            )


def is_quantized(check: Check) -> bool:
    sides = (check.training, check.base, check.target)
    return any(side and side.quantization for side in sides)


def rejection(check: Check, error: str, evidence: Evidence) -> SmokeResult:
    """The result for an adapter on which the engine failed with this error, unless the environment is the cause."""
    causes, folder = diagnose(check.target.known_errors, error.encode(errors="replace")), check.folder
    error = re.sub(r"\{.{80,}?\}", "{...}", error.replace(str(folder.absolute()), folder.name))[:300].rstrip(". ")
    if causes and causes[0].fault == "environment":
        return SmokeResult("not-run", causes[0].cause, causes[0].remedy)
    remedy = f"{causes[0].cause} {causes[0].remedy}" if causes else "The server's log has the traceback."
    if "--max-lora-rank" in remedy:
        remedy += f" This adapter needs {shell_command(check.target.required_flags([check]))}."
    return SmokeResult("rejected", f"{check.target.name} rejected the adapter: {error}.", remedy, evidence)


def _is_far_off(found: Parity) -> bool:
    """Too close to the noise to confirm, but rounding cannot make the slope this wrong."""
    return found.signal > 3 * found.floor and abs(found.slope - 1) > 0.4


def ran_on(engine: Engine, version: str | None, level: str, result: SmokeResult) -> SmokeResult:
    return msgspec.structs.replace(result, level=level, **{key_of(engine): version})
