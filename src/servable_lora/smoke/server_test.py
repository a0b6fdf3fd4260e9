"""Testing one adapter on a running server."""

import contextlib
import json
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from servable_lora.artifacts.evidence import Evidence, Parity, Probe, SmokeResult
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.engines.diagnosis import diagnose
from servable_lora.engines.protocol import Check, Server
from servable_lora.errors import HttpError, NotRunError
from servable_lora.formats.chat_templates import Chat
from servable_lora.formats.small_files import read_object
from servable_lora.smoke import parity

BLIND_GAIN = 64.0  # for an adapter that shows no effect, where no reference says how weak it is
_LIKELIEST = (-40, 1e-3)  # the range for the log-probability of a text's likeliest token. Logits lie outside it

_VALUES = {"generate": "log-probabilities", "classify": "scores", "embed": "vectors"}
_LOOK = "Run `servable-lora verify --smoke loader` to see which modules are used, and check the server's flags."


class _NotFiniteError(Exception):
    pass


@dataclass
class ServerTest:
    server: Server
    scratch: Path
    """For copies with another `lora_alpha`. The server must be able to see it."""
    in_float32: bool = False

    def __post_init__(self) -> None:
        self._name, self._root = self.server.base_model()
        self._bases: dict[object, list[float]] = {}

    def probe_ids(self) -> list[int]:
        return self.server.tokenize(self._name, parity.PROBE_TEXT)[: parity.PROBE_TOKENS]

    def chat_prompt(self, chat: Chat) -> list[int]:
        return self.server.chat_prompt(self._name, chat)

    def run(self, check: Check, reference: Probe | str) -> SmokeResult:
        """`reference` is the trained model's output, or why there is none."""
        try:
            if isinstance(reference, Probe):
                return self._parity(check, reference)
            self._check_base_by_name(check)
            remedy = "Train with the callback, which records the trained model's output."
            return self._effect(check, tuple(self.probe_ids()), reference, remedy)
        except _NotFiniteError:
            return SmokeResult("differs", "With the adapter, the server gives NaN.", "Serve it in bfloat16.", "effect")
        except HttpError as error:
            if error.status != 500 or not error.from_api:  # which is how the engine rejects an adapter
                raise NotRunError(f"The server answered {error.status} ({error}).", "Try again later.") from None
            if not check.adapter.heads:  # it may have died instead
                self._ask_base(check, reference.token_ids if isinstance(reference, Probe) else (1, 2, 3))
            elif not self.server.is_healthy():
                raise NotRunError(f"The server has stopped ({error}).", "See its log.") from None
            return rejection(check, str(error), "effect")

    def _parity(self, check: Check, probe: Probe) -> SmokeResult:
        ids = probe.token_ids
        quantized = (
            (check.training and check.training.quantization)
            or (check.base and check.base.quantization)
            or check.target.quantization
        )
        exact = self.in_float32 and probe.dtype == "float32"
        if len(base := self._base(check, ids)) != len(probe.base):
            detail = "The server's answers have another number of values than the trained model's."
            return SmokeResult("differs", detail, "Check the server's --pooler-config.", "parity")
        gap, values = parity.distance(base, probe.base) / parity.unit(probe), _VALUES[probe.task]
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
            with contextlib.suppress(NotRunError, _NotFiniteError):  # a server elsewhere cannot see the copy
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
        noise = parity.distance(base := self._base(check, ids), self._ask_base(check, ids))
        for gain in (1.0, BLIND_GAIN):
            if parity.distance(self._adapted(check, ids, gain), base) > max(3 * noise, 1e-4):
                detail = f"The adapter changes the server's output, but was not compared with the trained model: {why}."
                return SmokeResult("passed", detail, remedy, "effect", found)
        return SmokeResult("no-effect", "On the server, the adapter has no effect.", _LOOK, "effect", found)

    def _check_base_by_name(self, check: Check) -> None:
        """Where the log-probabilities cannot show that the server has the right base model, its name must."""
        assert check.base is not None
        ours, theirs = (re.sub(r"/snapshots/\w+/?$", "", name).lower() for name in (check.base.id, self._root))
        if re.split("/|--", ours.rstrip("/"))[-1] != re.split("/|--", theirs.rstrip("/"))[-1]:
            raise NotRunError(
                f"The server runs {self._root}, and the adapter is for another base model, {check.base.id}.",
                "Use a server for that model. If the two are the same, pass the server's with --base.",
            )

    def _ask(self, check: Check, model: str, ids: tuple[int, ...]) -> list[float]:
        if (task := check.task.kind) not in ("classify", "embed"):
            return self.server.log_probabilities(model, ids, with_head_lora=_has_head_lora(check))
        rows = self.server.pooled(model, task, [ids[:length] for length in parity.beginnings(ids)])
        lengths = [(math.hypot(*row) or 1.0) if task == "embed" else 1.0 for row in rows]
        return [value / length for row, length in zip(rows, lengths, strict=True) for value in row]

    def _base(self, check: Check, ids: tuple[int, ...]) -> list[float]:
        if (key := (ids, _has_head_lora(check), check.folder if check.adapter.heads else None)) not in self._bases:
            self._bases[key] = self._ask_base(check, ids)
        return self._bases[key]

    def _ask_base(self, check: Check, ids: tuple[int, ...]) -> list[float]:
        if check.adapter.heads:  # there are no scores without the adapter's head, so only its LoRA is switched off
            return self._adapted(check, ids, 0.0)
        try:
            values = self._ask(check, self._name, ids)
        except HttpError as error:
            remedy = f"Check that it runs the adapter's base model, and that it gives {_VALUES[check.task.kind]}."
            raise NotRunError(f"The server refused a request without any adapter ({error}).", remedy) from None
        if not all(map(math.isfinite, values)):
            detail = f"The server's base model gives no usable {_VALUES[check.task.kind]}."
            raise NotRunError(detail, "Restart it in bfloat16.")
        if check.task.kind == "generate" and not (any(values) and _LIKELIEST[0] < max(values) < _LIKELIEST[1]):
            raise NotRunError(
                "What the server gives as log-probabilities are not the model's own.",
                "Use a server that was started without --logprobs-mode.",
            )
        return values

    def _adapted(self, check: Check, ids: tuple[int, ...], gain: float) -> list[float]:
        folder = check.folder if gain == 1 else self._amplified(check, gain)
        with self.server.adapter(folder, fused_experts=check.layers.has_fused_experts) as name:
            values = self._ask(check, name, ids)
        if not all(map(math.isfinite, values)):
            raise _NotFiniteError
        return values

    def _amplified(self, check: Check, gain: float) -> Path:
        config, weights = read_object(check.folder / CONFIG_FILE), check.adapter.weights_file
        assert weights is not None
        config["lora_alpha"] *= gain
        config["alpha_pattern"] = {key: alpha * gain for key, alpha in (config.get("alpha_pattern") or {}).items()}
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        folder.chmod(0o755)  # the server may run as another user
        (folder / CONFIG_FILE).write_text(json.dumps(config))
        (folder / weights).symlink_to((check.folder / weights).absolute())
        return folder


def _has_head_lora(check: Check) -> bool:
    return any(pair.module.endswith("lm_head") for pair in check.adapter.pairs)


def rejection(check: Check, error: str, evidence: Evidence) -> SmokeResult:
    """The result for an adapter on which the engine failed with this error, unless the environment is the cause."""
    causes, folder = diagnose(check.target.known_errors, error.encode(errors="replace")), check.folder
    error = re.sub(r"\{.{80,}?\}", "{...}", error.replace(str(folder.absolute()), folder.name))[:300].rstrip(". ")
    if causes and causes[0].fault == "environment":
        return SmokeResult("not-run", causes[0].cause, causes[0].remedy)
    remedy = f"{causes[0].cause} {causes[0].remedy}" if causes else "The server's log has the traceback."
    return SmokeResult("rejected", f"{check.target.name} rejected the adapter: {error}.", remedy, evidence)


def _is_far_off(found: Parity) -> bool:
    """Too close to the noise to confirm, but rounding cannot make the slope this wrong."""
    return found.signal > 3 * found.floor and abs(found.slope - 1) > 0.4
