"""On two ranks: a ZeRO-3 checkpoint that holds the frozen weights too, and its base in shards.

The second argument multiplies the vocabulary, which makes the base larger and leaves the adapter as it is.
"""

import sys
from pathlib import Path

import torch
import transformers
from peft import get_peft_model

from benchmarks.saves import MODEL
from tests.support import cpu_ranks, modes, scenarios, tiny

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    cpu_ranks.allow_deepspeed()
    network = tiny.load(MODEL, torch.bfloat16)
    network.resize_token_embeddings(int(sys.argv[2]) * network.config.vocab_size, mean_resizing=False)
    if scenarios.rank() == 0:
        network.save_pretrained(folder / "base", max_shard_size="70MB")
    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    network = tiny.load(folder / "base", torch.bfloat16)
    model = get_peft_model(network, tiny.lora_config(r=16))
    args = transformers.TrainingArguments(**modes.settings("zero3", folder, max_steps=1, save_strategy="no"))
    trainer = transformers.Trainer(model=model, args=args, train_dataset=tiny.token_rows())
    trainer.train()
    trainer.model_wrapped.save_checkpoint(str(folder / "checkpoint"))
    trainer.save_model(str(folder / "checkpoint"))
    torch.distributed.barrier()
