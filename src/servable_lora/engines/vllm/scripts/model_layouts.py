"""Reading a `Layout` (see `artifacts/layout.py`) from a model that vLLM has built."""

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
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from vllm.lora import layers
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.multimodal.processing import InputProcessingContext

Rename = tuple[str, str, int]  # the pattern, replacement and count of one `re.sub`
EVERYTHING = {"enable_lora_embedding_modules": True, "enable_tower_connector_lora": True}


def of(candidates: Iterable[configs.Candidate], folder: Path) -> dict[str, Any]:
    """From the first candidate that builds. Some models build only if they are tied."""
    errors = []
    for tied, candidate in itertools.product((False, True), list(candidates)):
        while candidate is not None:
            try:
                return _layout(candidate.changed({"tie_word_embeddings": tied}), folder)
            except Exception as error:
                errors.append(error)
                candidate = configs.mended(candidate, error)
    raise ValueError(" | ".join(dict.fromkeys(map(_describe, errors))) or "it has no config")


def _describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-2:]
    return f"{' '.join(str(error).split())[:160]} ({', '.join(f'{Path(p.filename).name}:{p.lineno}' for p in place)})"


def _layout(candidate: configs.Candidate, folder: Path) -> dict[str, Any]:
    model = Built(candidate, folder / "default")
    supports, experts, packed = model.supports(), model.experts(), model.packed()
    for number, variant in enumerate(configs.variants(candidate)):
        with contextlib.suppress(Exception):
            other = Built(variant, folder / str(number))
            supports, experts, packed = other.supports() | supports, experts or other.experts(), other.packed() | packed
    if "applied" not in supports.values():
        raise ValueError("no layer takes LoRA")
    modules = _by_support(supports)
    # The model may bypass these layers. They stay unknown, unless `make forward` sees a forward pass call them.
    facts: dict[str, Any] = {"renames": model.renames, "modules": modules, "packed": packed}
    facts["unconfirmed"] = modules.pop("unconfirmed", None)
    if "embedding" in supports.values():
        tied = {}
        with contextlib.suppress(Exception):
            tied = Built(candidate.changed({"tie_word_embeddings": True}), folder / "tied").supports()
        facts["when_tied"] = {
            n: tied.get(n) for n, support in supports.items() if support == "embedding" != tied.get(n)
        }
    if getattr(model.manager, "supports_mm", False) and hasattr(model.manager, "_get_text_lora_name"):
        facts["text_prefix"] = model.manager.mm_mapping.language_model[0].rstrip(".") + "."
    if experts and experts.get("fused"):
        with contextlib.suppress(Exception):
            mixed = Built(candidate, folder / "mixed", enable_mixed_moe_lora_format=True).experts()
            experts |= {"parts": mixed["parts"]} if mixed else {}
    facts |= {"experts": experts, "pooling": model.manager.is_pooling_model}
    return {key: value for key, value in facts.items() if value}


def _by_support(supports: dict[str, str | None]) -> dict[str, list[str]]:
    modules = defaultdict(list)
    for name, support in sorted(supports.items()):
        if support:
            modules[support].append(name)
    return dict(sorted(modules.items()))


def _any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _without_processor(config: Any) -> contextlib.AbstractContextManager[Any]:
    """Some models ask their processor only whether it reads images or sounds."""
    reads = "image_processor" if hasattr(config, "vision_config") or hasattr(config, "vq_config") else "audio_processor"
    return mock.patch.object(
        InputProcessingContext, "get_hf_processor", return_value=SimpleNamespace(**{reads: object()})
    )


class Built:
    """One config, as vLLM and transformers build it."""

    def __init__(self, candidate: configs.Candidate, folder: Path, **options: Any) -> None:
        config, trained_class, settings = candidate
        config.dtype = "bfloat16"  # or an older vLLM asks the Hub for it, and waits
        config.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text("{}")  # 0.28 to 0.31 read it as they build Qwen2-VL
        options |= {"runner": "pooling"} if settings.get("pooling_runner") else {}
        options |= {"hf_overrides": functools.partial(configs.apply, settings)} if settings else {}
        if settings.get("needs_tokenizer"):
            words = Tokenizer(models.WordLevel({"?": 0, "<image>": 1}, "?"))
            transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
            options |= {"skip_tokenizer_init": False}
        with _without_processor(config):
            self.folder, self.worker = folder, meta_model.build(str(folder), EVERYTHING | options)
        self.manager = self.worker._adapter_manager
        self.trained = None
        with torch.device("meta"), contextlib.suppress(Exception):
            self.trained = trained_class(configs.apply(settings, copy.deepcopy(config)))
        mapper = getattr(self.manager.model, "hf_to_vllm_mapper", None)
        narrow = getattr(mapper, "get_rename_mapper", None) or getattr(mapper, "get_unstacked_mapper", None)
        self.mapper = narrow() if narrow else mapper  # vllm/lora/worker_manager.py
        self.renames = [rule for rule in _as_renames(self.mapper) if not re.search(r"LayerNorm|weight_[gv]", rule[0])]

    def supports(self) -> dict[str, str | None]:
        """A layer that fares differently from one block to the next, or that the model can bypass, gets None."""
        seen = defaultdict(set)
        wrapped = dict(self._wrapped())
        for name, support in wrapped.items():
            seen[_any_layer(name)].add(support)
        accepted: dict[str, bool] = {}
        layers = {*wrapped, *dict(self.manager.model.named_modules())}
        for name, module in self.trained.named_modules() if self.trained else ():
            if getattr(module._parameters.get("weight"), "ndim", 0) == 2 and "experts" not in name.split("."):
                served = self._served_name(name)
                served = f"model.{served}" if self.manager.is_pooling_model and f"model.{served}" in layers else served
                kind = _any_layer(served or name)
                if kind not in accepted:
                    accepted[kind] = self._accepts(name)
                seen[kind] -= set() if accepted[kind] else {wrapped.get(served or "")}
                seen[kind].add(wrapped.get(served or "", "ignored") if accepted[kind] else "rejected")
        return {name: supports.pop() if len(supports) == 1 else None for name, supports in seen.items()}

    def packed(self) -> dict[str, list[str]]:
        used = {name.rpartition(".")[2] for name in self.manager.packed_modules}
        return {
            name: parts for name, parts in self.manager.packed_modules_mapping.items() if name in used - {"experts"}
        }

    def experts(self) -> dict[str, Any] | None:
        found = {
            name: layer for name, layer in self.manager.modules.items() if isinstance(layer, layers.FusedMoEWithLoRA)
        }
        if not found:
            return None
        facts = {"modules": sorted(set(map(_any_layer, found)))}
        if all(type(layer).__name__ == "FusedMoE3DWithLoRA" for layer in found.values()):
            return facts | {"fused": True}
        names = self.manager.packed_modules_mapping.get("experts", [])
        return facts | {"parts": [name.removeprefix("experts.0.") for name in names if name.startswith("experts.0.")]}

    def _wrapped(self) -> Iterator[tuple[str, str | None]]:
        manager, model = self.manager, self.manager.model
        users = defaultdict(set)  # each plain layer's holders: its LoRA layers, and whatever calls it directly
        owners = defaultdict(list)
        for parent in model.modules():
            for attribute, child in parent._modules.items():
                users[id(child)].add(id(parent))
                owners[id(child)].append((type(parent), attribute))
        multimodal = getattr(manager, "supports_tower_connector_lora", False)
        language = tuple(manager.mm_mapping.language_model) if multimodal else ("",)
        # Llama 4 reorders the rows of these weights as it loads them, so reaching the layer is not enough.
        reorders = any(hasattr(module, "permute_qk_weight_for_rotary") for module in model.modules())
        # A runner of experts calls the router that it was given, which is the layer without LoRA.
        routers = {id(getattr(m, "gate", None)) for m in model.modules() if type(m).__name__.endswith("MoERunner")}
        latent = any("MLA" in repr(type(each).__mro__) or getattr(each, "use_mla", False) for each in model.modules())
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
                    yield part, "unconfirmed" if part.startswith(language) else None
                elif not getattr(manager, "supports_mm", False) and re.search(r"vis(ion|ual)|resampler", part):
                    yield part, None  # vLLM takes it for a part of the language model, whose tokens it does not have
                else:
                    yield part, "applied" if part.startswith(language) else "tower"

    def _served_name(self, name: str) -> str | None:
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


@functools.cache
def _running_code(module_class: type) -> str | None:
    """The methods that vLLM wrote for it, apart from those that build and load it. None if it is not vLLM's."""
    if not module_class.__module__.startswith("vllm.") or issubclass(module_class, torch.nn.Sequential):
        return None
    own = [each for each in module_class.__mro__ if each.__module__.startswith("vllm.")]
    methods = {name: method for each in reversed(own) for name, method in vars(each).items()}
    code = []
    for name in (name for name in methods if not re.search("init|load|weights", name)):
        with contextlib.suppress(TypeError, OSError):  # it is no function
            code += [inspect.getsource(vars(each)[name]) for each in own if name in vars(each)]
    return "\n".join(code)


def _is_only_called(owners: list[tuple[type, str]]) -> bool:
    """A kernel that is given the layer's weight does not see its LoRA."""
    code = [(_running_code(owner), attribute) for owner, attribute in owners]
    called = any(text is None or re.search(rf"\.{attribute}\b", text) for text, attribute in code)
    return called and not any(
        re.search(rf"\.{name}\.weight\b(?!\.(dtype|device|shape))", text or "") for text, name in code
    )


def _decodes_with_lora(layer: Any, owners: list[tuple[type, str]]) -> bool:
    """Some models multiply by the copies themselves, instead of leaving that to vLLM's attention layer."""
    own = (owner for owner, _ in owners if owner.__name__ != "MLAAttention")
    return hasattr(layer, "apply_mla_absorbed_kv_b_lora") and not any(
        "W_UK_T" in inspect.getsource(owner) for owner in own if _running_code(owner)
    )


def _as_renames(mapper: Any) -> list[Rename]:
    """A `WeightsMapper` as regular expressions, in the order in which its rules fire."""
    if mapper is None:
        return []
    renames = [
        *((p, r.target_patterns[0], 1) for r in getattr(mapper, "orig_to_new_renaming", ()) for p in r.source_patterns),
        *((pattern.pattern, new, 0) for pattern, new in getattr(mapper, "orig_to_new_regex", {}).items()),
        *((re.escape(old), new, 1) for old, new in mapper.orig_to_new_substr.items()),
        *((f"^{re.escape(old)}", new, 1) for old, new in mapper.orig_to_new_prefix.items()),
        *((f"{re.escape(old)}$", new, 1) for old, new in mapper.orig_to_new_suffix.items() if _may_end_factor(old)),
    ]
    return [rename for rename in renames if rename[1] is not None]


def _may_end_factor(suffix: str) -> bool:
    return "lora_" in suffix or ".weight".endswith(suffix)
