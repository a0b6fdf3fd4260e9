"""Testing one adapter on a running server."""

import contextlib
import json
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from servable_lora.model.config import CONFIG_FILE
from servable_lora.model.evidence import Parity, Probe, SmokeResult
from servable_lora.model.files import read_object
from servable_lora.pipeline import Subject
from servable_lora.smoke import parity
from servable_lora.smoke.children import NotRunError
from servable_lora.smoke.client import RefusedError, Server
from servable_lora.smoke.signatures import refusal

BLIND_GAIN = 64.0  # for an adapter that shows no effect, where no reference says how weak it is

_LOOK = "Run `servable-lora verify --smoke loader` to see which modules vLLM uses, and check the server's flags."


class _NotFiniteError(Exception):
    pass


@dataclass
class Trial:
    server: Server
    scratch: Path
    """For amplified copies. The server must be able to see it."""
    in_float32: bool = False

    def __post_init__(self) -> None:
        self._name, self._root = self.server.base_model()
        self._bases: dict[tuple[int, ...], list[float]] = {}

    def probe_ids(self) -> list[int]:
        return self.server.tokenize(self._name, parity.PROBE_TEXT)[: parity.PROBE_TOKENS]

    def run(self, subject: Subject, reference: Probe | str) -> SmokeResult:
        """`reference` is the trained model's probe, or why there is none."""
        try:
            if isinstance(reference, Probe):
                return self._parity(subject, reference)
            self._check_base_by_name(subject)
            return self._effect(subject, tuple(self.probe_ids()), reference, "Record it with the callback's `smoke`.")
        except _NotFiniteError:
            return SmokeResult("differs", "With the adapter, vLLM gives NaN.", "Serve it in bfloat16.", "effect")
        except RefusedError as error:
            return refusal(str(error), subject.folder, "effect")

    def _parity(self, subject: Subject, probe: Probe) -> SmokeResult:
        case, ids = subject.case, probe.token_ids
        flags = case.target.flags.argv if case.target.flags else ()
        quantized = (
            (case.training and case.training.quantization)
            or (case.base and case.base.quantization)
            or {"--quantization", "-q"} & set(flags)
        )
        exact = self.in_float32 and probe.dtype == "float32"
        gap = parity.distance(self._base(ids), probe.base)
        if quantized and gap > parity.HALF_FLOOR:
            self._check_base_by_name(subject)
        elif not quantized and gap > (parity.FLOAT32_FLOOR if exact else parity.HALF_FLOOR):
            return SmokeResult(
                "other-base",
                f"The server has other weights: without an adapter, its log-probabilities are {gap:.2g} off.",
                "Serve the model, and the revision, that the adapter was trained on.",
                "parity",
            )

        served = self._adapted(subject, ids, 1.0)
        found = parity.measure((probe.base, probe.trained), (self._base(ids), served), 1.0)
        if not parity.is_clear(found) and probe.amplified:
            with contextlib.suppress(NotRunError, _NotFiniteError):  # a server elsewhere cannot see the copy
                served = self._adapted(subject, ids, probe.gain)
                found = parity.measure((probe.base, probe.amplified), (self._base(ids), served), probe.gain)
        gap_note = f"Quantization puts {gap:.2g} between the two sides' bases." if quantized else ""
        if parity.is_clear(found) and parity.agrees(found):
            return SmokeResult("passed", gap_note, "Evaluate the served model." if quantized else "", "parity", found)
        if parity.is_clear(found) or _is_far_off(found):
            moved = parity.distance(served, self._base(ids)) > 0.02 * found.signal
            what = "does not change vLLM's output as it does the trained model's" if moved else "has no effect in vLLM"
            detail = f"The adapter {what} ({found.in_words()})."
            return SmokeResult("differs" if moved else "no-effect", detail, _LOOK, "parity", found)
        why = f"the effect is too close to the noise ({found.in_words()})"
        return self._effect(subject, ids, why, gap_note or "Test it on a server that runs in float32.", found)

    def _effect(
        self, subject: Subject, ids: tuple[int, ...], why: str, remedy: str, found: Parity | None = None
    ) -> SmokeResult:
        noise = parity.distance(self._base(ids), self._ask_base(ids))
        for gain in (1.0, BLIND_GAIN):
            if parity.distance(self._adapted(subject, ids, gain), self._base(ids)) > max(3 * noise, 1e-4):
                detail = f"The adapter has an effect in vLLM, but parity was not measured: {why}."
                return SmokeResult("passed", detail, remedy, "effect", found)
        return SmokeResult("no-effect", "The adapter has no effect in vLLM.", _LOOK, "effect", found)

    def _check_base_by_name(self, subject: Subject) -> None:
        """Where the log-probabilities cannot show that the server has the right base, its name must."""
        assert subject.case.base is not None
        ours, theirs = (re.sub(r"/snapshots/\w+/?$", "", name).lower() for name in (subject.case.base.id, self._root))
        if re.split("/|--", ours.rstrip("/"))[-1] != re.split("/|--", theirs.rstrip("/"))[-1]:
            raise NotRunError(
                f"The server runs {self._root}, and the adapter is for another base, {subject.case.base.id}.",
                "Use a server for that base. If the two are the same, give the server's as --base.",
            )

    def _base(self, ids: tuple[int, ...]) -> list[float]:
        if ids not in self._bases:
            self._bases[ids] = self._ask_base(ids)
        return self._bases[ids]

    def _ask_base(self, ids: tuple[int, ...]) -> list[float]:
        try:
            values = self.server.log_probabilities(self._name, ids)
        except RefusedError as error:
            remedy = "Check that it runs the adapter's base, and gives log-probabilities."
            raise NotRunError(f"The server refused the probe without any adapter ({error}).", remedy) from None
        if not all(map(math.isfinite, values)) or not any(values):
            raise NotRunError("The server's base gives no usable log-probabilities.", "Restart it, in bfloat16.")
        return values

    def _adapted(self, subject: Subject, ids: tuple[int, ...], gain: float) -> list[float]:
        folder = subject.folder if gain == 1 else self._amplified(subject, gain)
        try:
            with self.server.adapter(folder, fused_experts=subject.case.needs.fused_experts) as name:
                values = self.server.log_probabilities(name, ids)
        except RefusedError as error:
            if "Out of range float" in str(error):  # its JSON encoder meeting NaN
                raise _NotFiniteError from None
            raise
        if not all(map(math.isfinite, values)):
            raise _NotFiniteError
        return values

    def _amplified(self, subject: Subject, gain: float) -> Path:
        config, weights = read_object(subject.folder / CONFIG_FILE), subject.case.adapter.weights_file
        assert weights is not None
        config["lora_alpha"] *= gain
        config["alpha_pattern"] = {key: alpha * gain for key, alpha in (config.get("alpha_pattern") or {}).items()}
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        folder.chmod(0o755)  # the server may run as another user
        (folder / CONFIG_FILE).write_text(json.dumps(config))
        (folder / weights).symlink_to((subject.folder / weights).absolute())
        return folder


def _is_far_off(found: Parity) -> bool:
    """Too close to the noise to confirm, but a slope this wrong is no accident of rounding."""
    return found.signal > 3 * found.floor and abs(found.slope - 1) > 0.4
