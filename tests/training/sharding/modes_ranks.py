"""The scenarios of `test_modes.py`, which run on two real ranks."""

import errno
import os
from unittest import mock

import safetensors
import torch
from peft import PeftModel, get_peft_model
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import TrainerCallback

from servable_lora import NotServableError, ServableLoRA, Smoke
from servable_lora.training import run
from servable_lora.training.saving import conversion, manifests
from servable_lora.training.sharding import roll_call
from tests.support import cpu_ranks, faults, modes, scenarios, systems, tiny, trainers


def build(base, output, mode, callbacks, kind="trainer", lora=None, **overrides):
    settings = modes.settings(mode, output, **overrides)
    return trainers.build(
        kind, lambda: tiny.lora_model(base, dtype=modes.dtype(mode), **lora or {}), base, settings, callbacks
    )


def witnessed(trainer, **train):
    witness = modes.Witness(lambda: trainer.model)
    trainer.add_callback(witness)
    trainer.train(**train)
    return witness.weights


def outcome(trainer, **more):
    return {"losses": tiny.losses(trainer), "weights": modes.independent_gather(trainer.model), **more}


def stock(base, output, mode):
    trainer = build(base, output, mode, [])
    trainer.train()
    return outcome(trainer)


def every_save(base, output, mode):
    trainer = build(base, output, mode, [ServableLoRA(export_dir=output / "export", smoke=os.environ["SMOKE_URL"])])
    checkpoints = witnessed(trainer)
    sharded = modes.is_sharded(trainer.model)
    trainer.model.save_pretrained(output / "all-ranks")
    if scenarios.rank() == 0:
        trainer.model.save_pretrained(output / "rank-0")
        if mode == "ddp" or "sharded" in mode:  # where the stock call involves no other rank
            trainer.save_model(str(output / "save-model-on-rank-0"))
    trainer.save_model()
    seen = outcome(trainer, checkpoints=checkpoints, sharded=sharded)

    faults.turn_to_nan(trainer.model)
    if scenarios.rank() == 0:
        trainer.model.save_pretrained(output / "after-change")
    return seen


def with_engine(base, output, mode):
    trainer = build(base, output, mode, [ServableLoRA(smoke=Smoke("engine", python=systems.python_of("vllm")))])
    trainer.train()
    trainer.save_model()
    return outcome(trainer)


def pissa(base, output, mode):
    settings = modes.settings(mode, output, max_steps=2)
    lora = {"init_lora_weights": "pissa_niter_4"}
    model = tiny.lora_model(base, dtype=modes.dtype(mode), **lora)
    trainers.build("trainer", lambda: model, base, settings, [ServableLoRA(smoke=os.environ["SMOKE_URL"])]).train()
    return {}


def second_stage(base, output, mode):
    first = output.with_name(f"pissa@{mode}") / "checkpoint-2/servable/default"
    cpu_ranks.forget_the_last_trainer()
    network = PeftModel.from_pretrained(tiny.load(base, modes.dtype(mode)), first).merge_and_unload()
    model = get_peft_model(network, tiny.lora_config(r=1))
    settings = modes.settings(mode, output, max_steps=2)
    trainers.build("trainer", lambda: model, base, settings, [ServableLoRA(stack=first, merge=True)]).train()
    return {}


def steered(base, output, mode):
    def make_model():
        model = tiny.lora_model(base, dtype=modes.dtype(mode))
        model.get_base_model().model.layers[1].mlp.register_forward_hook(lambda _, given, result: result + 0.2)
        return model

    cpu_ranks.forget_the_last_trainer()
    settings = modes.settings(mode, output, save_steps=100)
    trainer = trainers.build("trainer", make_model, base, settings, [ServableLoRA(on_failure="stop")])
    trainer.train()
    return {"step": trainer.state.global_step}


def resumed(base, output, mode, run="every_save"):
    trainer = build(base, output, mode, [] if run == "stock" else [ServableLoRA()])
    trainer.train(resume_from_checkpoint=str(output.with_name(f"{run}@{mode}") / "checkpoint-2"))
    return outcome(trainer)


VARIANTS = {
    "sft": {"kind": "sft"},
    "dpo": {"kind": "dpo"},
    "grpo": {"kind": "grpo"},
    "named": {"lora": {"adapter_name": "lora"}},
    "checkpointing": {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
    "reentrant": {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "compiled": {"torch_compile": True, "torch_compile_backend": "eager"},
    "only-model": {"save_only_model": True},
    "best": {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "metric_for_best_model": "earliness",
    },
}


def variant(base, output, mode, name):
    trainer = build(base, output, mode, [ServableLoRA()], **VARIANTS[name])
    if name == "best":
        trainer.compute_metrics = lambda prediction: {"earliness": -trainer.state.global_step}
    checkpoints = witnessed(trainer)
    if scenarios.rank() == 0:
        trainer.model.save_pretrained(output / "by-hand")
    trainer.save_model()
    return outcome(trainer, checkpoints=checkpoints)


def diverges(base, output, mode, on_failure):
    callbacks = [faults.Diverges(4), ServableLoRA(on_failure=on_failure)]
    trainer = build(base, output, mode, callbacks, max_steps=8, save_total_limit=1)
    error = None
    try:
        trainer.train()
    except NotServableError as caught:
        error = str(caught)
    verdicts = [(entry["step"], entry["servable"]) for entry in trainer.state.log_history if "servable" in entry]
    return {"error": error, "step": trainer.state.global_step, "verdicts": verdicts}


def our_fault(base, output, mode, fault):
    """Something of ours fails on the writing rank, at every save."""
    owner, name, error = {
        "disk": (manifests, "write_manifest", OSError(errno.ENOSPC, "full")),
        "bug": (conversion, "read_back", KeyError()),
    }[fault]
    trainer = build(base, output, mode, [ServableLoRA(on_failure="raise")])
    with mock.patch.object(owner, name, side_effect=error):
        checkpoints = witnessed(trainer)
    return outcome(trainer, checkpoints=checkpoints)


def cannot_attach(base, output, mode):
    """On the writing rank alone, as training begins."""
    trainer = build(base, output, mode, [ServableLoRA()], max_steps=2)
    error = OSError() if scenarios.rank() == 0 else None
    with mock.patch.object(run, "RunState", wraps=run.RunState, side_effect=error):
        checkpoints = witnessed(trainer)
    return outcome(trainer, checkpoints=checkpoints)


def full_disk(base, output, mode):
    """It ends the launch."""
    trainer = build(base, output, mode, [ServableLoRA()], max_steps=8)

    def writes(*args, **kwargs):
        if trainer.state.global_step > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return mock.DEFAULT

    with mock.patch("safetensors.torch.serialize_file", wraps=safetensors.serialize_file, side_effect=writes):
        trainer.train()


def between_evaluations(base, output, mode):
    """A forward pass leaves some of FSDP2's units gathered. If rank 0 alone freed them, the next would hang."""
    trainer = build(base, output, mode, [ServableLoRA()], max_steps=2)
    trainer.train()
    before = trainer.evaluate()["eval_loss"]
    gathered = [any(type(p) is torch.nn.Parameter for p in trainer.model.parameters())]
    trainer.model.save_pretrained(output / "by-hand")
    gathered.append(any(type(p) is torch.nn.Parameter for p in trainer.model.parameters()))
    return {"gathered": gathered, "losses": [before, trainer.evaluate()["eval_loss"]]}


class SavesByHand(TrainerCallback):
    """Between checkpoints, in each way in which PEFT's own `save_pretrained` works under FSDP."""

    def __init__(self, trainer, output):
        self.trainer = trainer
        self.output = output
        self.weights = None

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step != 1:
            return
        model = self.trainer.model
        wrapped = self.trainer.model_wrapped
        self.weights = modes.independent_gather(model)
        if isinstance(wrapped, FullyShardedDataParallel):
            with FullyShardedDataParallel.summon_full_params(wrapped, writeback=False):
                if scenarios.rank() == 0:
                    model.save_pretrained(self.output / "own-gather")
        else:
            model.save_pretrained(self.output / "own-gather", state_dict=model.state_dict())
        model.save_pretrained(self.output / "all-ranks", is_main_process=scenarios.rank() == 0)


def between_checkpoints(base, output, mode):
    trainer = build(base, output, mode, [ServableLoRA()])
    trainer.add_callback(by_hand := SavesByHand(trainer, output))
    trainer.train()
    return outcome(trainer, by_hand=by_hand.weights)


def tensor_parallel(base, output):
    from transformers.distributed import DistributedConfig

    settings = modes.settings("ddp", output, max_steps=2, save_only_model=True)
    base = output.with_name("even-base")

    def make_model():
        network = tiny.load(base, distributed_config=DistributedConfig(tp_size=2))
        return get_peft_model(network, tiny.lora_config(r=8))

    with mock.patch("accelerate.ParallelismConfig._validate_accelerator"):  # which wants GPUs
        trainer = trainers.build("trainer", make_model, base, settings, [ServableLoRA(smoke="loader")])
    trainer.train()
    return outcome(trainer)


def own_saving(base, output, mode):
    """A subclass that takes frozen weights from the gathered state."""
    trainer = build(base, output, mode, [ServableLoRA()], max_steps=2)

    class Subclass(type(trainer)):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if self.args.should_save:
                torch.save(state_dict, f"{output_dir}/state.pt")

    trainer.__class__ = Subclass
    trainer.train()
    return outcome(trainer)


if __name__ == "__main__":
    cpu_ranks.allow_deepspeed()
    cpu_ranks.allow_fsdp()
    roll_call.SECONDS_FOR_THE_OTHERS = 2
    scenarios.main(globals())
