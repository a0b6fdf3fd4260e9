"""Each supported trainer, on tiny data."""

import transformers
import trl
from datasets import Dataset

from tests.support import tiny

PROMPTS = [f"Count to {number}:" for number in range(24)]


def build(kind, make_model, base, settings, callbacks):
    """The arguments come before the model, since under ZeRO-3 they decide how it is loaded."""
    prompts = Dataset.from_list([{"prompt": text, "chosen": " yes", "rejected": " no"} for text in PROMPTS])
    options = {"train_dataset": tiny.token_rows(), "eval_dataset": tiny.token_rows(4)}
    if kind == "trainer":
        trainer = transformers.Trainer
        args = transformers.TrainingArguments(**settings)
    elif kind == "sft":
        trainer = trl.SFTTrainer
        args = trl.SFTConfig(**settings)
    elif kind == "dpo":
        trainer = trl.DPOTrainer
        args = trl.DPOConfig(**settings)
        options = {"train_dataset": prompts}
    else:
        trainer = trl.GRPOTrainer
        args = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=4)
        options = {"train_dataset": prompts.select_columns("prompt"), "reward_funcs": _reward}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return trainer(model=make_model(), args=args, processing_class=tokenizer, callbacks=callbacks, **options)


def _reward(completions, **kwargs):
    return [float(sum(map(ord, text)) % 17) for text in completions]
