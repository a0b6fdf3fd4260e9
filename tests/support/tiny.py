"""Tiny random models, and trainers for them."""

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m['role'] + '\\n' + m['content'] + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<s>assistant\\n' }}{% endif %}"
)
VOCAB_SIZE = 259
# The odd size gives tensors that two or three ranks cannot split evenly.
SIZES = {"hidden_size": 64, "intermediate_size": 221, "num_hidden_layers": 2, "num_attention_heads": 2}
SETTINGS = SIZES | {
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
PROBE = [1, *range(40, 250, 7)]


def save_tokenizer(folder, specials=(), merges=()):
    """`specials` are further special tokens, after the three usual ones, the 256 bytes and the pairs in `merges`."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), *specials]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.add_tokens(list(specials), special_tokens=True)
    tokenizer.save_pretrained(folder)
    saved = folder / "tokenizer_config.json"
    saved.write_text(saved.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))  # for transformers 4
    return len(tokens)


def save_base(folder, model_type="llama", *, specials=(), merges=(), **overrides):
    settings = SETTINGS | {"vocab_size": save_tokenizer(folder, specials, merges), "tie_word_embeddings": False}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings | overrides)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def load(base, dtype=torch.float32, **options):
    keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    return transformers.AutoModelForCausalLM.from_pretrained(base, **{keyword: dtype}, **options)


def lora_config(**overrides):
    defaults = {"r": 7, "lora_alpha": 14, "lora_dropout": 0.1, "target_modules": "all-linear"}
    return LoraConfig(task_type="CAUSAL_LM", **defaults | overrides)


def lora_model(base, *, adapter_name="default", dtype=torch.float32, **lora):
    transformers.set_seed(0)
    return get_peft_model(load(base, dtype), lora_config(**lora), adapter_name=adapter_name)


def token_lists(count=48):
    rows = torch.randint(3, VOCAB_SIZE, (count, 12), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row, "labels": row} for row in rows]


def token_rows(count=48):
    from datasets import Dataset  # the tests for GPUs run without it

    return Dataset.from_list(token_lists(count))


def settings(output, **overrides):
    """Training arguments for four steps, with a checkpoint at every second."""
    defaults = {
        "output_dir": str(output),
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 2,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return defaults | overrides


def trainer(model, output, callbacks=(), tokenizer=None, **overrides):
    """A plain `Trainer` in this process."""
    return transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(**settings(output, use_cpu=True, **overrides)),
        train_dataset=token_rows(),
        eval_dataset=token_rows(4),
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def log_probabilities(model):
    """Of each token of the probe after the first."""
    ids = torch.tensor([PROBE])
    model.eval()
    with torch.no_grad():
        logits = model(input_ids=ids).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
