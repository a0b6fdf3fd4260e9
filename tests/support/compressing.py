"""Quantize a model with llm-compressor, in its own environment: python -m tests.support.compressing IN OUT SCHEME..."""

import sys
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier


def recipe_for(scheme):
    layers = {"targets": "Linear", "ignore": ["lm_head"]}
    if scheme == "GPTQ":
        return [GPTQModifier(scheme="W4A16", **layers)]
    if scheme == "AWQ":
        return [AWQModifier(), QuantizationModifier(scheme="W4A16_ASYM", **layers)]
    if scheme == "SmoothQuant":
        return [SmoothQuantModifier(smoothing_strength=0.8), QuantizationModifier(scheme="W8A8", **layers)]
    return [QuantizationModifier(scheme=scheme, **layers)]


def main(source, out, *schemes):
    torch.Tensor.pin_memory = lambda tensor: tensor  # AWQ pins its inputs, which needs a GPU
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rows = torch.randint(3, 250, (8, 64), generator=torch.Generator().manual_seed(0)).tolist()
    dataset = Dataset.from_list([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows])
    for scheme in schemes:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        calibration = {}
        if scheme in ("GPTQ", "AWQ", "SmoothQuant", "NVFP4"):
            calibration = {"dataset": dataset, "num_calibration_samples": len(rows), "max_seq_length": 64}
        oneshot(model=model, recipe=recipe_for(scheme), **calibration)
        model.save_pretrained(Path(out, scheme), save_compressed=True)
        tokenizer.save_pretrained(Path(out, scheme))


if __name__ == "__main__":
    main(*sys.argv[1:])
