"""An adapter in a GGUF file. Its update is compared exactly, without any base weights."""

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.artifacts.stages import Stage
from servable_lora.comparison.exports.gguf_export import GgufWeights, weights_of
from servable_lora.comparison.exports.tensor_sums import LOST_BELOW, TensorSums, by_group
from servable_lora.comparison.exports.weight_stages import IF_UNCLEAR, Measured, judge_update
from servable_lora.errors import ReadError
from servable_lora.formats.gguf_files import GgufFile
from servable_lora.repair import names, updates
from servable_lora.repair.arrays import Array, as_float
from servable_lora.repair.editable import EditableAdapter
from servable_lora.text import some

_NO_BASE = Stage("base", "not-compared", "A GGUF adapter does not hold the base model.")
_AS_A_MERGE = "Merge the adapter with `servable-lora fix --merge`, and convert that model."


def compare_adapter(adapter: EditableAdapter, file: GgufFile) -> Measured:
    names.clean(adapter)
    check = adapter.check
    if check.base is None:
        raise ReadError("the base model's config is not known")
    beyond_lora = _beyond_lora(adapter)
    if beyond_lora:
        detail = f"A GGUF adapter holds only plain LoRA, and this one was trained with {some(beyond_lora)}."
        return Measured(_NO_BASE, Stage("adapter", "differs", detail, _AS_A_MERGE))
    if any(keys.is_expert(pair.module) for pair in check.adapter.pairs):
        return Measured(_NO_BASE, Stage("adapter", "not-compared", "LoRA on experts is not read here.", IF_UNCLEAR))

    weights = weights_of(file, check.base.settings)
    alpha = file.setting("adapter.lora.alpha")
    unused = set(file.tensors)
    sums = []
    for pair in check.adapter.pairs:
        (update,) = updates.unpack(adapter, [pair]).values()
        name = weights.name_of(f"{pair.module}.weight") or ""
        unused -= {f"{name}.lora_a", f"{name}.lora_b"}
        sums.append(_best_sums(pair.module, update, weights, name, alpha))

    stage, share = judge_update(sums)
    if stage.result == "same" and unused:
        detail = f"It also has tensors that the adapter lacks ({some(sorted(unused))})."
        stage = Stage("adapter", "differs", detail, "Convert this adapter again.")
    elif stage.result == "differs":
        stage = Stage("adapter", "differs", stage.detail, _remedy(adapter))
    return Measured(_NO_BASE, stage, share)


def _beyond_lora(adapter: EditableAdapter) -> list[str]:
    check = adapter.check
    features = list(check.config.variants)
    if changes_base(check.facts.init):
        features.append(str(check.facts.init))
    for key in adapter.tensors:
        is_frozen_copy = keys.copied_module(key) and check.evidence.equals_base.get(key, True)
        if not keys.split_lora_key(key) and not is_frozen_copy:
            features.append(keys.short(key))
    return features


def _remedy(adapter: EditableAdapter) -> str:
    fields = adapter.fields
    if fields.get("use_rslora") or fields.get("alpha_pattern"):
        return (
            "llama.cpp's converter ignores use_rslora and alpha_pattern, and scales by lora_alpha / r. "
            f"Put the scales into lora_alpha before you convert. Or: {_AS_A_MERGE}"
        )
    return "Convert this adapter again."


def _best_sums(module: str, update: updates.Update, weights: GgufWeights, name: str, alpha: float | None) -> TensorSums:
    want = (as_float(update.b[0]) * update.scale, as_float(update.a[0]))
    stored_a = weights.matrix(f"{name}.lora_a")
    stored_b = weights.matrix(f"{name}.lora_b")
    nothing = (want[0] * 0, want[1])
    if stored_a is None or stored_b is None:
        return _sums(module, want, nothing)

    a = stored_a.whole().T if update.embedding else stored_a.whole()
    b = stored_b.whole()
    if a.ndim != 2 or a.shape[1] != want[1].shape[1] or b.shape != (len(want[0]), len(a)):
        return _sums(module, want, nothing)
    if alpha:  # src/llama-adapter.h, `get_scale`
        b = b * (alpha / len(a))

    orders = [b]
    if weights.may_be_interleaved(name):
        interleaved = weights.in_trained_order(b)
        orders = [interleaved] if weights.architecture == "llama" else [b, interleaved]
    return min((_sums(module, want, (order, a)) for order in orders), key=lambda sums: sums.residual.sum())


def _sums(module: str, want: tuple[Array, Array], got: tuple[Array, Array]) -> TensorSums:
    def products(one: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
        """Return the dot product of each row of the two updates, without forming them."""
        b, a = one
        other_b, other_a = other
        return by_group(np.einsum("ij,ij->i", b @ (a @ other_a.T), other_b))

    got_got = products(got, got)
    if not np.isfinite(got_got).all():
        raise ReadError(f"it has NaN or infinite values for {module}")
    sums = TensorSums(module, products(want, want), products(got, want), got_got, noise_weight=0.0)
    has_lost_update = bool(sums.want_want.any()) and abs(sums.scale) < LOST_BELOW
    return sums._replace(unexplained=float(sums.residual.sum()), has_lost_update=has_lost_update)
