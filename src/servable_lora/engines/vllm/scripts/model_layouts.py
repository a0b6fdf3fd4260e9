"""Reading a `Layout` (see `artifacts/layout.py`) and a `Trial` from a model that vLLM has built."""

import contextlib
import copy
import functools
import inspect
import itertools
import json
import re
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import meta_model
import model_configs as configs
import start_trial
import torch
import transformers
from safetensors.torch import save_file
from start_trial import any_layer
from tokenizers import Tokenizer, models
from vllm.lora import layers
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.multimodal.processing import InputProcessingContext

Rename = tuple[str, str, int]  # the pattern, replacement and count of one `re.sub`
EVERYTHING = {"enable_lora_embedding_modules": True, "enable_tower_connector_lora": True}


def of(candidates: Iterable[configs.Candidate], folder: Path) -> dict[str, Any]:
    """Return the layout and the trial of the first candidate that builds. Some build only with tied embeddings."""
    errors = []
    for tied, candidate in itertools.product((False, True), list(candidates)):
        while candidate is not None:
            try:
                return _layout_and_trial(candidate.changed({"tie_word_embeddings": tied}), folder)
            except Exception as error:
                errors.append(error)
                candidate = configs.mended(candidate, error)

    reasons = dict.fromkeys(_describe(error) for error in errors)
    raise ValueError(" | ".join(reasons) or "it has no config")


def _describe(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[-2:]
    places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    message = " ".join(str(error).split())
    return f"{message[:160]} ({places})"


def _layout_and_trial(candidate: configs.Candidate, folder: Path) -> dict[str, Any]:
    model = Built(candidate, folder / "default")
    supports = model.supports()
    experts = model.experts()
    packed = model.packed()
    built = [model]
    for number, variant in enumerate(configs.variants(candidate)):
        try:
            other = Built(variant, folder / str(number))
            merged_supports = other.supports() | supports
            merged_experts = experts or other.experts()
            merged_packed = other.packed() | packed
        except Exception:  # a variant that fails at any step adds nothing
            continue
        supports = merged_supports
        experts = merged_experts
        packed = merged_packed
        built.append(other)
    if "applied" not in supports.values():
        raise ValueError("no layer takes LoRA")

    modules = _by_support(supports)
    facts: dict[str, Any] = {"renames": model.renames, "modules": modules, "packed": packed}
    # The model may bypass these layers. They stay unknown, unless `make forward` sees a forward pass call them.
    facts["unconfirmed"] = modules.pop("unconfirmed", None)
    if "embedding" in supports.values():
        facts["when_tied"] = _changes_when_tied(candidate, folder / "tied", supports)
    if getattr(model.manager, "supports_mm", False) and hasattr(model.manager, "_get_text_lora_name"):
        facts["text_prefix"] = model.manager.mm_mapping.language_model[0].rstrip(".") + "."

    if experts and experts.get("fused"):
        with contextlib.suppress(Exception):
            mixed = Built(candidate, folder / "mixed", enable_mixed_moe_lora_format=True).experts()
            if mixed:
                experts["parts"] = mixed["parts"]
    facts["experts"] = experts
    facts["pooling"] = model.manager.is_pooling_model
    layout = {key: value for key, value in facts.items() if value}
    result = {"layout": layout, "trial": start_trial.joined([each.trial() for each in built])}
    if transformers.__version__.startswith("4."):
        result["default_rope_theta"] = getattr(candidate.config.get_text_config(), "rope_theta", None)
    return result


def _changes_when_tied(
    candidate: configs.Candidate, folder: Path, supports: dict[str, str | None]
) -> dict[str, str | None]:
    """Return the embedding layers whose support changes when the embeddings are tied, each with its new support."""
    tied = {}
    with contextlib.suppress(Exception):
        tied = Built(candidate.changed({"tie_word_embeddings": True}), folder).supports()

    changes = {}
    for name, support in supports.items():
        if support == "embedding" and tied.get(name) != "embedding":
            changes[name] = tied.get(name)
    return changes


def _by_support(supports: dict[str, str | None]) -> dict[str, list[str]]:
    modules = defaultdict(list)
    for name, support in sorted(supports.items()):
        if support:
            modules[support].append(name)
    return dict(sorted(modules.items()))


def _without_processor(config: Any) -> contextlib.AbstractContextManager[Any]:
    """Replace the processor by a stub. Some models ask it only whether it reads images or audio."""
    reads_images = hasattr(config, "vision_config") or hasattr(config, "vq_config")
    attribute = "image_processor" if reads_images else "audio_processor"
    processor = SimpleNamespace(**{attribute: object()})
    return mock.patch.object(InputProcessingContext, "get_hf_processor", return_value=processor)


class Built:
    """The models that vLLM and transformers build from one config."""

    def __init__(self, candidate: configs.Candidate, folder: Path, **options: Any) -> None:
        config, trained_class, settings = candidate
        config.dtype = "bfloat16"  # or an older vLLM asks the Hub for it, and waits
        config.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text("{}")  # 0.28 to 0.31 read it as they build Qwen2-VL

        if settings.get("pooling_runner"):
            options["runner"] = "pooling"
        if settings:
            options["hf_overrides"] = functools.partial(configs.apply, settings)
        if settings.get("needs_tokenizer"):
            words = Tokenizer(models.WordLevel({"?": 0, "<image>": 1}, "?"))
            transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
            options["skip_tokenizer_init"] = False

        self.folder = folder
        with _without_processor(config):
            self.worker = meta_model.build(str(folder), EVERYTHING | options)
        self.manager = self.worker._adapter_manager

        self.trained = None
        without_values = mock.patch.object(transformers.PreTrainedModel, "initialize_weights")
        with torch.device("meta"), without_values, contextlib.suppress(Exception):
            self.trained = trained_class(configs.apply(settings, copy.deepcopy(config)))

        mapper = getattr(self.manager.model, "hf_to_vllm_mapper", None)
        narrow = getattr(mapper, "get_rename_mapper", None) or getattr(mapper, "get_unstacked_mapper", None)
        self.mapper = narrow() if narrow else mapper  # as in vllm/lora/worker_manager.py
        self.renames = [rule for rule in _as_renames(self.mapper) if not re.search(r"LayerNorm|weight_[gv]", rule[0])]

    def supports(self) -> dict[str, str | None]:
        """Return what vLLM does with LoRA on each layer.

        A layer gets None if that differs from one block to the next, or if the model can bypass the layer.
        """
        seen = defaultdict(set)
        wrapped = dict(self._wrapped())
        for name, support in wrapped.items():
            seen[any_layer(name)].add(support)

        accepted: dict[str, bool] = {}
        served_layers = {*wrapped, *dict(self.manager.model.named_modules())}
        for name in self._trained_layers():
            served = self._served_name(name)
            if self.manager.is_pooling_model and f"model.{served}" in served_layers:
                served = f"model.{served}"
            kind = any_layer(served or name)
            if kind not in accepted:
                accepted[kind] = self._accepts(name)

            if accepted[kind]:
                seen[kind].add(wrapped.get(served or "", "ignored"))
            else:
                seen[kind].discard(wrapped.get(served or ""))
                seen[kind].add("rejected")

        supports = {}
        for kind, outcomes in seen.items():
            supports[kind] = outcomes.pop() if len(outcomes) == 1 else None
        return supports

    def trial(self) -> dict[str, Any]:
        shapes = {}
        for name in self._trained_layers():
            assert self.trained is not None
            shapes[self._served_name(name)] = tuple(self.trained.get_submodule(name).weight.shape)
        result: dict[str, Any] = start_trial.run(self.worker, shapes)
        return result

    def packed(self) -> dict[str, list[str]]:
        used = {name.rpartition(".")[2] for name in self.manager.packed_modules} - {"experts"}
        return {name: parts for name, parts in self.manager.packed_modules_mapping.items() if name in used}

    def experts(self) -> dict[str, Any] | None:
        expert_layers = {
            name: layer for name, layer in self.manager.modules.items() if isinstance(layer, layers.FusedMoEWithLoRA)
        }
        if not expert_layers:
            return None

        modules = sorted({any_layer(name) for name in expert_layers})
        if all(type(layer).__name__ == "FusedMoE3DWithLoRA" for layer in expert_layers.values()):
            return {"modules": modules, "fused": True}

        names = self.manager.packed_modules_mapping.get("experts", [])
        parts = [name.removeprefix("experts.0.") for name in names if name.startswith("experts.0.")]
        return {"modules": modules, "parts": parts}

    def _trained_layers(self) -> Iterator[str]:
        """Yield the names of the layers in transformers' model that have a weight matrix, apart from the experts."""
        if not self.trained:
            return
        for name, module in self.trained.named_modules():
            has_matrix = getattr(module._parameters.get("weight"), "ndim", 0) == 2
            if has_matrix and "experts" not in name.split("."):
                yield name

    def _wrapped(self) -> Iterator[tuple[str, str | None]]:
        """Yield the name and the support of each layer that vLLM has wrapped for LoRA, apart from the experts."""
        manager = self.manager
        modules = list(manager.model.modules())
        users = defaultdict(set)  # each plain layer's holders: its LoRA layers, and whatever calls it directly
        owners = defaultdict(list)
        for parent in modules:
            for attribute, child in parent._modules.items():
                users[id(child)].add(id(parent))
                owners[id(child)].append((type(parent), attribute))

        language_prefixes: tuple[str, ...] = ("",)
        if getattr(manager, "supports_tower_connector_lora", False):
            language_prefixes = tuple(manager.mm_mapping.language_model)
        # Llama 4 reorders the rows of these weights as it loads them, so reaching the layer is not enough.
        reorders = any(hasattr(module, "permute_qk_weight_for_rotary") for module in modules)
        # A runner of experts calls the router that it was given, which is the layer without LoRA.
        runners = [module for module in modules if type(module).__name__.endswith("MoERunner")]
        routers = {id(getattr(runner, "gate", None)) for runner in runners}
        latent = any(_has_latent_attention(module) for module in modules)

        for name, layer in manager.modules.items():
            if isinstance(layer, layers.FusedMoEWithLoRA):
                continue
            for part in manager.packed_modules.get(name, [name]):
                if isinstance(layer, layers.VocabParallelEmbeddingWithLoRA | layers.LogitsProcessorWithLoRA):
                    yield part, "embedding"
                elif latent and part.endswith("kv_b_proj") and not _decodes_with_lora(layer, owners[id(layer)]):
                    yield part, "ignored"  # latent attention decodes with a copy of the base's weight
                elif id(layer.base_layer) in routers or part.endswith("conv1d"):  # a kernel reads the latter's weight
                    yield part, "ignored"
                elif len(users[id(layer.base_layer)]) > 1 or (reorders and part.endswith(("q_proj", "k_proj"))):
                    yield part, None
                elif not (part.endswith("kv_b_proj") or _is_only_called(owners[id(layer)])):
                    yield part, "unconfirmed" if part.startswith(language_prefixes) else None
                elif not getattr(manager, "supports_mm", False) and re.search(r"vis(ion|ual)|resampler", part):
                    yield part, None  # vLLM takes it for a part of the language model, whose tokens it does not have
                elif part.startswith(language_prefixes):
                    yield part, "applied"
                else:
                    yield part, "tower"

    def _served_name(self, name: str) -> str | None:
        """Return vLLM's name for a layer of transformers' model, and check that the recorded renames give the same."""
        key = f"{name}.lora_A.weight"
        try:
            served = parse_fine_tuned_lora_name(key, self.mapper)[0]
        except (ValueError, AttributeError):  # the mapper drops it
            return None

        for pattern, new, count in self.renames:
            key = re.sub(pattern, new, key, count=count)
        if key != f"{served}.lora_A.weight":
            raise ValueError(f"the recorded renames turn {name} into {key}, and vLLM into {served}")
        return str(served)

    def _accepts(self, name: str) -> bool:
        """Whether vLLM's loader takes an adapter on this one layer."""
        config = {"r": 1, "lora_alpha": 1, "target_modules": [name]}
        (self.folder / "adapter_config.json").write_text(json.dumps(config))
        tensors = {f"base_model.model.{name}.lora_{letter}.weight": torch.ones(1, 1) for letter in "AB"}
        save_file(tensors, self.folder / "adapter_model.safetensors")
        try:
            self.worker._load_adapter(LoRARequest("probe", 1, str(self.folder)))
        except (ValueError, AttributeError):
            return False
        return True


def _has_latent_attention(module: torch.nn.Module) -> bool:
    return "MLA" in repr(type(module).__mro__) or getattr(module, "use_mla", False)


@functools.cache
def _running_code(module_class: type) -> str | None:
    """Return the source of the methods that vLLM wrote for the class, apart from those that build and load it.

    Return None if the class is not vLLM's.
    """
    if not module_class.__module__.startswith("vllm.") or issubclass(module_class, torch.nn.Sequential):
        return None

    vllm_classes = [base for base in module_class.__mro__ if base.__module__.startswith("vllm.")]
    attributes: dict[str, object] = {}
    for base in reversed(vllm_classes):
        attributes.update(vars(base))

    code = []
    for name in attributes:
        if re.search("init|load|weights", name):
            continue
        with contextlib.suppress(TypeError, OSError):  # it is not a function
            code += [inspect.getsource(vars(base)[name]) for base in vllm_classes if name in vars(base)]
    return "\n".join(code)


def _is_only_called(owners: list[tuple[type, str]]) -> bool:
    """Whether the layer's owners call it, and do not read its weight.

    A kernel that is given the layer's weight does not see its LoRA.
    """
    is_called = False
    reads_weight = False
    for owner, attribute in owners:
        code = _running_code(owner)
        if code is None or re.search(rf"\.{attribute}\b", code):
            is_called = True
        if code and re.search(rf"\.{attribute}\.weight\b(?!\.(dtype|device|shape))", code):
            reads_weight = True
    return is_called and not reads_weight


def _decodes_with_lora(layer: torch.nn.Module, owners: list[tuple[type, str]]) -> bool:
    """Whether latent attention applies this layer's LoRA when it decodes.

    Some models multiply by the copies of the weight themselves, instead of leaving that to vLLM's attention layer.
    """
    if not hasattr(layer, "apply_mla_absorbed_kv_b_lora"):
        return False
    for owner, _ in owners:
        if owner.__name__ != "MLAAttention" and _running_code(owner) and _mentions_absorbed_weights(owner):
            return False
    return True


@functools.cache
def _mentions_absorbed_weights(owner: type) -> bool:
    return "W_UK_T" in inspect.getsource(owner)


def _as_renames(mapper: Any) -> list[Rename]:
    """Return the rules of a `WeightsMapper` as regular expressions, in the order in which they apply."""
    if mapper is None:
        return []

    renames = []
    for renaming in getattr(mapper, "orig_to_new_renaming", ()):
        for pattern in renaming.source_patterns:
            renames.append((pattern, renaming.target_patterns[0], 1))
    for regex, new in getattr(mapper, "orig_to_new_regex", {}).items():
        renames.append((regex.pattern, new, 0))
    for old, new in mapper.orig_to_new_substr.items():
        renames.append((re.escape(old), new, 1))
    for old, new in mapper.orig_to_new_prefix.items():
        renames.append((f"^{re.escape(old)}", new, 1))
    for old, new in mapper.orig_to_new_suffix.items():
        if _may_end_factor(old):
            renames.append((f"{re.escape(old)}$", new, 1))
    return [(pattern, new, count) for pattern, new, count in renames if new is not None]


def _may_end_factor(suffix: str) -> bool:
    """Whether the name of a LoRA factor could end with this suffix."""
    return "lora_" in suffix or ".weight".endswith(suffix)
