"""The scenarios of `test_zero3.py`, which run on real DeepSpeed ranks."""

from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
import transformers
from peft import get_peft_model
from trl import SFTConfig, SFTTrainer

from servable_lora import PreflightError, ServableLoRA
from servable_lora.training.sharding import buckets, ranks, zero3
from tests.support import cpu_ranks, modes, scenarios, tiny
from tests.support.modes import Witness, independent_gather


def build(base, output, callbacks, *, zero=None, lora=None, prepare=None, **overrides):
    args = SFTConfig(**modes.settings("zero3", output, zero=zero, **overrides))
    transformers.set_seed(0)
    model = tiny.load(base, torch.bfloat16)
    if prepare:
        prepare(model)
    return SFTTrainer(
        model=get_peft_model(model, tiny.lora_config(**lora or {})),
        args=args,
        train_dataset=tiny.token_rows(),
        eval_dataset=tiny.token_rows(6),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(base),
        callbacks=callbacks,
    )


class SavesByHand(transformers.TrainerCallback):
    """What users write: `save_pretrained` from a callback, on one rank."""

    def save(self, args, state, model, label):
        if state.is_world_process_zero:
            model.save_pretrained(f"{args.output_dir}/by-hand/{label}-{state.global_step}")

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 3:
            self.save(args, state, model, "step")

    def on_save(self, args, state, control, model, **kwargs):
        self.save(args, state, model, "save")


def outcome(trainer, **more):
    return {"losses": tiny.losses(trainer), "weights": independent_gather(trainer.model), **more}


def train_and_save(base, output, **options):
    trainer = build(base, output, [ServableLoRA(preflight="warn")], max_steps=2, **options)
    trainer.train()
    trainer.model.save_pretrained(output / "by-hand")
    trainer.save_model()
    return outcome(trainer)


def stock(base, output, **overrides):
    trainer = build(base, output, [], **overrides)
    trainer.train()
    if scenarios.rank() == 0:
        trainer.model.save_pretrained(output / "by-hand")
    return outcome(trainer)


def stock_float16(base, output):
    with mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True):
        return stock(base, output, bf16=False, fp16=True)


def undisturbed(base, output):
    """`stock` with the callback, and nothing else."""
    trainer = build(base, output, [])
    trainer.add_callback(ServableLoRA())
    trainer.train()
    trainer.save_model()
    return outcome(trainer, probe=tiny.log_probabilities(trainer.model_wrapped))


def every_save(base, output):
    witness = Witness(lambda: trainer.model)
    trainer = build(base, output, [ServableLoRA(), SavesByHand(), witness], max_steps=5, save_steps=2)
    trainer.train()
    model = trainer.model
    model.save_pretrained(output / "by-hand/all-ranks")
    if scenarios.rank() == 0:
        model.save_pretrained(output / "by-hand/rank-0")
    trainer.evaluate()
    state = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
    if scenarios.rank() == 0:
        model.save_pretrained(output / "by-hand/after-reading")
        model.save_pretrained(output / "by-hand/own-state", state_dict=state)
        model.save_pretrained(output / "by-hand/ungathered-state", state_dict=model.state_dict())
    trainer.save_model()
    final = independent_gather(model)

    # The last element is in the last rank's shard, so nothing that rank 0 holds changes.
    large = model.get_parameter("base_model.model.model.layers.0.mlp.up_proj.lora_B.default.weight")
    with deepspeed.zero.GatheredParameters([large], modifier_rank=0):
        large.data[-1, -1] += 1
    model.save_pretrained(output / "by-hand/after-edit")
    trainer.save_model(str(output / "by-hand/edited"))
    edited = independent_gather(model)
    large.ds_tensor.data.mul_(2)
    model.save_pretrained(output / "by-hand/after-shard-write")
    return {"checkpoints": witness.weights, "final": final, "edited": edited}


def resumed(base, output):
    trainer = build(base, output, [ServableLoRA()])
    trainer.train(resume_from_checkpoint=str(output.with_name("undisturbed") / "checkpoint-2"))
    return outcome(trainer)


def resumed_stock(base, output):
    trainer = build(base, output, [])
    trainer.train(resume_from_checkpoint=str(output.with_name("stock") / "checkpoint-2"))
    return outcome(trainer)


def traffic(base, output):
    trainer = build(base, output, [ServableLoRA()], max_steps=1, save_strategy="no")
    trainer.train()
    messages = {}
    for label, size in {"default": buckets.BUCKET_BYTES, "small": 1001}.items():
        with (
            mock.patch.object(buckets, "BUCKET_BYTES", size),
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather,
            mock.patch.object(deepspeed.zero, "GatheredParameters", side_effect=AssertionError("the stock gather ran")),
        ):
            trainer.save_model(str(output / label))
        messages[label] = [sum(part.nbytes for part in call.args[0]) for call in all_gather.call_args_list]
    return outcome(trainer, messages=messages)


def gather_off(base, output):
    return train_and_save(base, output, zero={"stage3_gather_16bit_weights_on_model_save": False})


def offload(base, output):
    return train_and_save(
        base, output, zero={"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    )


def public_route(base, output):
    with mock.patch.object(zero3, "_has_plain_shard", return_value=False):
        return train_and_save(base, output)


def failed_gather(base, output):
    class OutOfMemoryOnRank1:
        def __getattr__(self, name):
            failing = name == "empty" and scenarios.rank() == 1
            return mock.Mock(side_effect=torch.OutOfMemoryError) if failing else getattr(torch, name)

    with mock.patch.object(buckets, "torch", OutOfMemoryOnRank1()):
        return train_and_save(base, output)


def modules_to_save(base, output):
    return train_and_save(base, output, lora={"modules_to_save": ["lm_head", "norm"]})


def embedding_lora(base, output):
    return train_and_save(base, output, lora={"target_modules": ["embed_tokens", "up_proj"]})


def resized(base, output):
    return train_and_save(base, output, prepare=lambda model: model.resize_token_embeddings(263, mean_resizing=False))


def mixed_dtypes(base, output):
    """DeepSpeed's engine may cast a whole model to one dtype, so these parameters are partitioned without it."""
    torch.manual_seed(0)
    dtypes = [torch.bfloat16, torch.float32, torch.float16, torch.float32]
    model = torch.nn.ParameterList(torch.randn(2 * i + 1, 5).to(dtype) for i, dtype in enumerate(dtypes))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    deepspeed.zero.Init(module=model, config_dict_or_path={"train_micro_batch_size_per_gpu": 1})
    assert all(parameter.numel() == 0 for parameter in model)
    shards = zero3.Zero3(model, torch.device("cpu"))
    with ranks.together(torch.device("cpu")) as failures:
        shards.gather(before, failures, keep=True)
    return {"before": before, "after": shards.whole(before)}


def refused(base, output):
    trainer = build(base, output, [ServableLoRA()], lora={"modules_to_save": ["lm_head"]})
    try:
        trainer.train()
    except PreflightError as error:
        return {"error": str(error), "step": trainer.state.global_step}
    return {}


if __name__ == "__main__":
    cpu_ranks.allow_deepspeed()
    scenarios.main(globals())
