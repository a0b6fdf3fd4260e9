"""The scenarios of `test_faults.py`, which run on two real ranks."""

import datetime
import random
import time
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from peft.tuners.lora import LoraLayer

from examples.cpu_vllm import free_port
from servable_lora import ServableLoRA
from servable_lora.comparison.parity import PROBE_TOKENS
from servable_lora.training.sharding import zero3
from tests.support import cpu_ranks, modes, scenarios, servers, tiny, trainers
from tests.support.adapters import with_second_adapter
from tests.support.steps import Steps
from tests.training.sharding.modes_ranks import build, outcome, witnessed

STEPS = Steps()


def nobody_listening():
    """With it as the smoke test's URL, the callback records log-probabilities at each checkpoint."""
    return f"http://127.0.0.1:{free_port()}"


def stock(base, output, mode, steps="4"):
    trainer = build(base, output, mode, [], max_steps=int(steps), save_strategy="no")
    trainer.train()
    return outcome(trainer)


def probe_fails(base, output, mode, rank):
    """One rank runs out of memory in the middle of the third forward pass of the first checkpoint's probe."""
    trainer = build(base, output, mode, [ServableLoRA(smoke=nobody_listening())])
    calls = []
    layer = next(module for name, module in trainer.model.named_modules() if name.endswith("1.mlp.up_proj.base_layer"))
    forward = layer.forward

    def failing(*args):
        is_probe = not layer.training and args[0].shape[1] == PROBE_TOKENS
        if is_probe:
            calls.append(args[0].shape)
        if is_probe and len(calls) == 3 and scenarios.rank() == int(rank):
            raise torch.OutOfMemoryError("injected")
        return forward(*args)

    layer.forward = failing
    checkpoints = witnessed(trainer)
    return outcome(trainer, checkpoints=checkpoints)


def pissa_start_fails(base, output, mode):
    """On one rank, before the gather of the initial adapter."""
    settings = modes.settings(mode, output, max_steps=2)
    callback = ServableLoRA()
    model = tiny.lora_model(base, dtype=modes.dtype(mode), init_lora_weights="pissa")
    trainer = trainers.build("trainer", lambda: model, base, settings, [callback])
    first = next(module for module in model.modules() if isinstance(module, LoraLayer))

    class Scaling(dict):
        def __getitem__(self, name):
            first.scaling = dict(self)
            if scenarios.rank() == 1:
                raise MemoryError("injected")
            return first.scaling[name]

    first.scaling = Scaling(first.scaling)
    trainer.train()
    return outcome(trainer)


def evaluation_then_public_gather(base, output, with_callback):
    # With a larger bucket or reuse distance, a tiny model stays gathered and nothing is left to prefetch.
    zero = {
        "stage3_prefetch_bucket_size": 5000,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    }
    in_flight = []

    class Looks(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, model, **kwargs):
            in_flight.extend(name for name, each in model.named_parameters() if each.ds_status.name == "INFLIGHT")

    callbacks = [Looks(), *[ServableLoRA()] * (with_callback == "ours")]
    settings = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3}
    trainer = build(base, output, "zero3", callbacks, zero=zero, max_steps=6, save_only_model=True, **settings)
    with mock.patch.object(zero3, "_has_plain_shard", return_value=False):
        trainer.train()
    return outcome(trainer, in_flight=in_flight)


def over_an_older_adapter(base, output, mode):
    """`save_pretrained` into folders that hold checkpoint 2."""
    trainer = build(base, output, mode, [ServableLoRA(export_dir=output / "export")])

    class SavesEarly(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            for name in ("rank-1", "all-ranks", "pickled") if state.global_step == 2 else ():
                trainer.save_model(str(output / name))

    trainer.add_callback(SavesEarly())
    trainer.train()
    trainer.model.save_pretrained(output / "all-ranks")
    trainer.model.save_pretrained(output / "pickled", safe_serialization=False)
    if scenarios.rank() == 1:
        trainer.model.save_pretrained(output / "rank-1")
    return outcome(trainer)


def own_gather_and_staging_fails(base, output, mode):
    trainer = build(base, output, mode, [ServableLoRA()], max_steps=2, save_strategy="no")
    trainer.train()
    state = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
    if scenarios.rank() == 0:
        with mock.patch("servable_lora.training.saving.session.save_staged", side_effect=OSError("injected")):
            trainer.model.save_pretrained(output, state_dict=state)
    return outcome(trainer)


def selected_adapters(base, output, mode):
    settings = modes.settings(mode, output, max_steps=2)
    model = with_second_adapter(tiny.lora_model(base))
    trainer = trainers.build("trainer", lambda: model, base, settings, [ServableLoRA(export_dir=output / "export")])
    trainer.train()
    trainer.save_model()
    model.save_pretrained(output, selected_adapters=["second"])
    return outcome(trainer)


TEMPLATES = {
    "random": "{{ range(99) | random }}" + tiny.CHAT_TEMPLATE,
    "endless": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
}


def chat_template(base, output, kind, with_callback):
    """The data collator draws on Python's generator, as augmentation does."""
    trainer = build(base, output, "ddp", [ServableLoRA()] * (with_callback == "ours"))
    trainer.processing_class.chat_template = TEMPLATES[kind]
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: collate(random.sample(rows, 1))
    random.seed(0)
    trainer.train()
    return outcome(trainer, next_draw=random.random())


def slow_smoke_test(base, output, mode):
    """Every request is answered well within the timeout. Another process group is less patient than the default."""
    with servers.serving(servers.slow_vllm(base, 2.4)) as url:
        trainer = build(base, output, mode, [ServableLoRA(smoke=url)], ddp_timeout=45, max_steps=2)
        impatient = dist.new_group(timeout=datetime.timedelta(seconds=9))
        started = time.monotonic()
        trainer.train()
        dist.barrier(impatient)
        for parameter in trainer.model.parameters():
            parameter.data.mul_(2 if parameter.requires_grad else 1)
        trainer.save_model()
        dist.barrier(impatient)
        dist.destroy_process_group(impatient)
    return {"seconds": time.monotonic() - started}


def weight_sync(base, output, mode):
    """TRL's asynchronous GRPO calls this function at every step."""
    from trl.trainer.async_grpo_trainer import save_lora_adapter

    trainer = build(base, output, mode, [ServableLoRA(export_dir=output / "export")], save_strategy="no")

    class Syncs(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            save_lora_adapter(model, trainer.accelerator, "default", f"{output}/.vllm_lora/v{state.global_step}")

    trainer.add_callback(Syncs())
    trainer.train()
    return outcome(trainer)


def merges_and_unmerges(base, output, mode):
    """As TRL 0.x does for each generation with vLLM."""
    import deepspeed

    trainer = build(base, output, mode, [ServableLoRA()])

    class Generates(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
                model.merge_adapter()
                model.unmerge_adapter()

    trainer.add_callback(Generates())
    trainer.train()
    return {}


def random_faults(base, output, mode, seed, saves, kind="fail"):
    """From the third checkpoint on, one random step of each save fails on one random rank, or kills it."""
    draw = random.Random(seed)
    faults = []

    class Before(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            weights = modes.independent_gather(trainer.model)
            if scenarios.rank() == 0:
                torch.save(weights, output / f"weights-{state.global_step}.pt")
            dist.barrier()
            rank = int(draw.random() < 0.3)
            (function, call) = (draw.random(), draw.random())
            target = None
            if state.global_step > 2 and rank == scenarios.rank() and self.steps:  # under DDP, rank 1 has none
                name = sorted(self.steps)[int(function * len(self.steps))]
                target = (name, 1 + int(call * self.steps[name]))
                print("Fault at", state.global_step, target, flush=True)
            STEPS.start(target, kill=kind == "kill")

    class After(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            STEPS.stop()
            faults.extend([state.global_step] * STEPS.fired)
            if state.global_step == 2:
                before.steps = STEPS.seen

    before = Before()
    callback = ServableLoRA(export_dir=output / "export", smoke=nobody_listening())
    trainer = build(base, output, mode, [before, callback, After()], max_steps=int(saves), save_steps=1, ddp_timeout=60)
    trainer.train()
    return outcome(trainer, faults=faults)


def comparison_fails(base, output, mode, runs):
    """In each run but the first, one random step of the comparisons after step 3 fails on one random rank."""
    draw = random.Random(0)
    outcomes = []
    steps = {}

    class Before(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                rank = int(draw.random() < 0.3)
                function = draw.random()
                name = sorted(steps)[int(function * len(steps))] if steps and rank == scenarios.rank() else None
                print("Fault at", name, flush=True)
                STEPS.start((name, 1))

    class After(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                STEPS.stop()
                steps.update(STEPS.seen if not outcomes else {})

    for number in range(int(runs)):
        cpu_ranks.forget_the_last_trainer()
        callbacks = [Before(), ServableLoRA(), After()]
        trainer = build(base, output / str(number), mode, callbacks, save_steps=4, ddp_timeout=180)
        trainer.train()
        outcomes.append(outcome(trainer, fired=STEPS.fired))
    return {"runs": outcomes}


if __name__ == "__main__":
    cpu_ranks.allow_deepspeed()
    cpu_ranks.allow_fsdp()
    scenarios.main(globals())
