"""vLLM's own model and LoRA loader, on the meta device: no GPU, no base weights and no engine.

    python meta_model.py REQUEST.json REPLY.json

This runs in vLLM's interpreter, which need not have servable-lora, so it imports nothing from the package. All use
of vLLM's internals is in this folder. `make facts` runs it on every recorded version.
"""

import contextlib
import dataclasses
import importlib
import inspect
import itertools
import json
import os
import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_ACTIVATIONS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick", "gelu_new", "gelu_fast")
_ids = itertools.count(1)  # vLLM answers True for an id that it has tried before, even if that failed


def prepare() -> None:
    """Import vLLM so that it builds models on a machine on which it cannot run them."""
    import_for_cpu()
    _wrap_experts_without_kernels()


def import_for_cpu() -> None:
    os.environ.update(ENVIRONMENT)
    import torch
    import vllm.platforms

    vars(torch._C._cpu).setdefault("_is_avx512_supported", lambda: False)  # 0.17 asks for it, and later torch lacks it
    vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cpu.CpuPlatform"
    vllm.platforms._current_platform = None  # 0.26 has already chosen one
    type(vllm.platforms.current_platform).check_and_update_config = classmethod(lambda cls, config: None)

    with contextlib.suppress(ImportError):  # from 0.26, it replaces the CUDA calls that constructors make
        importlib.import_module("vllm.v1.worker.cpu.shm")
    for kernel in _ACTIVATIONS:
        if not hasattr(torch.ops._C, kernel):  # layers look these up as they are built
            setattr(torch.ops._C, kernel, None)

    # vLLM would start a second Python to inspect a model's class, only to spare a GPU.
    registry: Any = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda inspect_class: inspect_class()

    with contextlib.suppress(ImportError):
        triton = importlib.import_module("vllm.model_executor.layers.fused_moe.experts.triton_moe")
        triton.TritonExperts._supports_current_device = staticmethod(lambda: True)
    _build_as_for_a_gpu()


def _build_as_for_a_gpu() -> None:
    """Make vLLM build models as it does for a GPU.

    Some models have a class of their own for NVIDIA's GPUs, and some layers refuse to be built for a CPU.
    """
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.platforms import current_platform

    platform: Any = type(current_platform)
    registered: Any = importlib.import_module("vllm.model_executor.models.registry")._LazyRegisteredModel
    load_class = registered.load_model_cls
    check_experts = FusedMoEConfig.__post_init__
    choose_attention = platform.get_attn_backend_cls

    def load_nvidia_class(self: Any) -> Any:
        if self.module_name.startswith("vllm.models."):
            with contextlib.suppress(Exception):
                importlib.import_module(f"{self.module_name}.nvidia.model")
                with mock.patch.object(platform, "is_cuda", return_value=True):
                    importlib.reload(sys.modules[self.module_name])
        return load_class(self)

    def check_as_on_a_gpu(self: Any) -> None:
        is_gated = getattr(self, "is_act_and_mul", True)
        with mock.patch.object(platform, "is_xpu", return_value=not is_gated):
            check_experts(self)

    def choose_dense_attention(*args: Any, **kwargs: Any) -> Any:
        wanted = kwargs.get("attn_selector_config")
        if wanted is not None:
            kwargs["attn_selector_config"] = wanted._replace(use_sparse=False)
        path = choose_attention(*args, **kwargs)
        if wanted is not None and wanted.use_sparse:
            pkgutil.resolve_name(path).get_impl_cls().is_sparse = True
        return path

    registered.load_model_cls = load_nvidia_class
    FusedMoEConfig.__post_init__ = check_as_on_a_gpu
    platform.get_attn_backend_cls = staticmethod(choose_dense_attention)


def _wrap_experts_without_kernels() -> None:
    """Let the experts' LoRA layer be built without a GPU kernel.

    Its constructor ends by choosing one, but the layer can take weights without it.
    """
    from vllm.lora.layers import FusedMoEWithLoRA

    construct = FusedMoEWithLoRA.__init__

    def without_kernel(self: Any, base_layer: Any) -> None:
        experts = getattr(base_layer, "routed_experts", base_layer)
        method = getattr(experts, "quant_method", self)
        with contextlib.suppress(Exception), mock.patch.object(type(method), "is_monolithic", False, create=True):
            construct(self, base_layer)

    FusedMoEWithLoRA.__init__ = without_kernel
    FusedMoEWithLoRA.set_mapping = lambda self, wrapper: None


@contextlib.contextmanager
def configured(model: str, options: dict[str, Any]) -> Iterator[Any]:
    """Yield vLLM's config, set up for one rank. `options` are `EngineArgs` fields, and unknown ones are dropped."""
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs

    fields = {field.name for field in dataclasses.fields(EngineArgs)} - {"enable_tower_connector_lora"}
    options = {name: value for name, value in options.items() if name in fields}
    defaults = {
        "dtype": "bfloat16",
        "enable_lora": True,
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "max_model_len": 64,
    }
    config = EngineArgs(model, **(defaults | options)).create_engine_config()

    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/group", 0, backend="gloo")
        distributed.destroy_model_parallel()  # the groups depend on the model: only experts get an expert group
        distributed.ensure_model_parallel_initialized(1, 1)
        yield config


def with_lora(config: Any, network: Any, device: Any) -> Any:
    """Add LoRA layers to the model, and return vLLM's LoRA worker for it."""
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    arguments = [network.embedding_modules]
    if "embedding_padding_modules" in inspect.signature(LRUCacheWorkerLoRAManager).parameters:
        arguments.append(network.embedding_padding_modules)
    worker = LRUCacheWorkerLoRAManager(config, device, *arguments)

    frozen = network.requires_grad_(False)
    if "vllm_config" in inspect.signature(worker.create_lora_manager).parameters:
        worker.create_lora_manager(frozen, config)
    else:
        worker.create_lora_manager(frozen)
    return worker


def build(model: str, options: dict[str, Any]) -> Any:
    """Build the model on the meta device, and return its LoRA worker."""
    import torch
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model

    def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor.new_ones(tensor.shape, device="cpu")
        return tensor.to("cpu")

    def to_int(tensor: torch.Tensor) -> int:
        return int(to_cpu(tensor).item())

    towers: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if options.get("enable_tower_connector_lora") and hasattr(EngineArgs, "enable_tower_connector_lora"):
        towers = _with_towers()

    with configured(model, options) as config, torch.device("meta") as device, towers:
        # Some constructors read a number from a tensor, such as Apertus's activation.
        with mock.patch.multiple(torch.Tensor, cpu=to_cpu, __int__=to_int):
            network = initialize_model(config)
        _name_the_experts(network, config.model_config.hf_text_config.model_type)
        return with_lora(config, network, device)


def _name_the_experts(network: Any, model_type: str) -> None:
    """Tell the Transformers back end whether the experts' weights are named w1, w2 and w3.

    It normally learns that from the weights, which are not loaded here.
    """
    for module in network.modules():
        if hasattr(module, "_is_mixtral_format"):
            conversions = importlib.import_module("transformers.conversion_mapping")
            steps = conversions.get_checkpoint_conversion_mapping(model_type) or ()
            patterns = itertools.chain.from_iterable(step.source_patterns for step in steps)
            module._is_mixtral_format = any(".w1." in pattern for pattern in patterns)


@contextlib.contextmanager
def _with_towers() -> Iterator[None]:
    """Wrap what `--enable-tower-connector-lora` wraps, without the processor that only sizes its buffers."""
    from vllm.lora.model_manager import LoRAModelManager

    initialize = LoRAModelManager._maybe_init_mm

    def with_towers(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        model = self.model
        parts = self.mm_mapping
        if hasattr(model, "get_mm_lora_token_counts") and hasattr(model, "supports_tower_connector_lora"):
            wraps_tower = model.supports_tower_connector_lora
            wraps_connector = wraps_tower
            with contextlib.suppress(Exception):
                counts = model.get_mm_lora_token_counts(modality="image", mm_kwargs=None, num_mm_embeds=256)
                if counts[1] is None:
                    wraps_connector = False
        else:  # the interface defines both methods, with no body
            wraps_tower = _implements(model, "get_num_mm_encoder_tokens")
            wraps_connector = _implements(model, "get_num_mm_connector_tokens")

        prefixes = []
        if wraps_tower:
            prefixes.extend(parts.tower_model)
        if wraps_connector:
            prefixes.extend(parts.connector)
        for prefix in prefixes:
            self.punica_wrapper_mapping[prefix] = self.punica_wrapper_mapping[parts.language_model[0]]
        self.supports_tower_connector_lora = wraps_tower

    with mock.patch.object(LoRAModelManager, "_maybe_init_mm", with_towers):
        yield


def _implements(model: Any, method: str) -> bool:
    return hasattr(model, method) and not getattr(model, method).__qualname__.startswith("Supports")


def load(worker: Any, path: str, *, fused_experts: bool = False) -> dict[str, Any]:
    """Load an adapter. Return vLLM's error, or else each module's scale and the modules that no layer asked for."""
    from vllm.lora import worker_manager
    from vllm.lora.request import LoRARequest

    model_class = worker_manager.LoRAModel
    model_module = sys.modules[model_class.__module__]
    parse = model_module.parse_fine_tuned_lora_name
    look_up = model_class.get_lora
    read = worker._load_adapter

    served: dict[str, str] = {}
    scales: dict[str, float] = {}
    used: set[str] = set()

    def parse_and_note(key: str, *mapper: Any) -> Any:
        result = parse(key, *mapper)
        if mapper and ".lora_" in key:
            served[key] = result[0]
        return result

    def read_and_note(request: Any) -> Any:
        adapter = read(request)
        scales.update({name: float(weights.scaling) for name, weights in adapter.loras.items()})
        used.clear()  # what was looked up so far was only validated
        return adapter

    def look_up_and_note(self: Any, name: str) -> Any:
        used.add(name)
        return look_up(self, name)

    number = next(_ids)
    options = {"is_3d_lora_weight": True} if fused_experts else {}
    request = LoRARequest(f"adapter-{number}", number, path, **options)
    try:
        with (
            mock.patch.object(model_module, "parse_fine_tuned_lora_name", parse_and_note),
            mock.patch.object(model_class, "get_lora", look_up_and_note),
            mock.patch.object(worker, "_load_adapter", read_and_note),
        ):
            worker.add_adapter(request)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    finally:
        worker.remove_all_adapters()

    applied = {}
    unused = []
    for key, name in served.items():
        if name in used and name in scales:
            applied[key] = scales[name]
        else:
            unused.append(key)
    return {"scales": applied, "unused": unused}


def main(request_file: str, reply_file: str) -> None:
    request = json.loads(Path(request_file).read_text())
    prepare()
    import argument_checks
    import vllm

    replies: list[dict[str, Any]] = []
    for job in request:
        refusal = argument_checks.refusal(job["model"], job["flags"]) if job.get("flags") else None
        if refusal:
            replies.append({"refusal": refusal})
            continue
        try:
            worker = build(job["model"], job["options"])
        except Exception as error:
            replies.append({"error": f"{type(error).__name__}: {error}"})
        else:
            replies.append({"adapters": [load(worker, **adapter) for adapter in job["adapters"]]})
    Path(reply_file).write_text(json.dumps({"version": vllm.__version__, "jobs": replies}))


if __name__ == "__main__":
    main(*sys.argv[1:])
