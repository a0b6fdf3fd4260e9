"""Can vLLM put LoRA on the base model, and is it the model that was trained on?"""

from collections.abc import Iterator

from servable_lora.model import keys
from servable_lora.rules.case import Case
from servable_lora.rules.core import Family, Problem
from servable_lora.rules.features import MERGE, SMOKE
from servable_lora.target.facts import KNOWN_VERSIONS, release
from servable_lora.text import some

rules = Family()

_FOR_NEW_TOKENS = (
    f"Reuse tokens that the base has, or save the resized model and train on that as the base, or {MERGE}."
)


@rules.rule("error")
def adapter_as_base(case: Case) -> Iterator[Problem]:
    """An adapter was given as the model. vLLM finds no config there, or fails with a `KeyError` on `lora_A`."""
    if case.base_is_adapter:
        recorded = case.config.base_model_name_or_path
        yield Problem(
            f"{case.base_error}.",
            f"Give the model that it was trained on{f' (its config says {recorded})' if recorded else ''}. "
            "The adapter goes in --lora-modules.",
        )


@rules.rule("unchecked", unless=["adapter-as-base"])
def unknown_base(case: Case) -> Iterator[Problem]:
    """The base model could not be found or read, so the adapter's names and shapes were not compared with it."""
    if case.base_error:
        yield Problem(f"{case.base_error}.", "Give the model's folder or Hub id with --base.")


@rules.rule("error", irreparable=True)
def unsupported_architecture(case: Case) -> Iterator[Problem]:
    """vLLM runs this architecture, but without LoRA: `--enable-lora` fails at start-up."""
    if case.base and case.architecture and case.architecture.lora is False:
        yield Problem(
            f"{case.target} has no LoRA support for {case.base.architecture}.", f"Choose another base, or {MERGE}."
        )


@rules.rule("unchecked", unless=["unsupported-architecture", "pooling-task"])
def unknown_architecture(case: Case) -> Iterator[Problem]:
    """There is no record of which of this architecture's layers get LoRA in this version of vLLM."""
    if case.base is None or case.layout:
        return
    if case.target.known:
        yield Problem(
            f"There is no record of how {case.target} applies LoRA to {case.base.architecture or 'this model'}.",
            SMOKE,
        )
    else:
        yield Problem(
            f"There is no record of how {case.target} applies LoRA: the records start at {KNOWN_VERSIONS[0]}.",
            "If a later version will serve the adapter, name it with --vllm or vllm=.",
        )


@rules.rule("error", irreparable=True)
def new_vocabulary(case: Case) -> Iterator[Problem]:
    """Training used more or fewer embedding rows than the base has. vLLM serves an adapter on the base's vocabulary."""
    if extra := next((name for name in case.adapter.neighbours if name.startswith("new_embeddings.")), None):
        yield Problem(f"{extra} holds new tokens, which vLLM ignores from 0.13 on.", _FOR_NEW_TOKENS)
        return
    if case.base is None or (rows := case.base.vocab_size) is None:
        return
    trained = _trained_rows(case)
    record = case.training or case.adapter.tokenizer
    tokens = record.token_count if record else None
    if trained not in (None, rows):
        change = f"The model was trained with {trained} embedding rows, and the base has {rows}."
    elif tokens and tokens > max(rows, case.base.token_count or 0):
        change = f"The adapter's tokenizer has {tokens} tokens, and the base has {rows} embedding rows."
    else:
        return
    yield Problem(
        f"{change} vLLM cannot change the vocabulary for an adapter.",
        _FOR_NEW_TOKENS,
    )


def _trained_rows(case: Case) -> int | None:
    if case.training and case.training.vocab_size:
        return case.training.vocab_size
    whole = ("embed_tokens.weight", "lm_head.weight", "embed_tokens.base_layer.weight", "lm_head.base_layer.weight")
    shapes = [tensor.shape for key, tensor in case.tensors.items() if key.endswith(whole) and len(tensor.shape) == 2]
    return shapes[0][0] if shapes else None


def _copies(case: Case) -> list[str]:
    return [key for key, tensor in case.tensors.items() if keys.copied_module(key) and tensor.peak is not None]


@rules.rule("error", unless=["new-vocabulary", "empty-tensor"])
def changed_embedding(case: Case) -> Iterator[Problem]:
    """PEFT saves a copy of an embedding that has LoRA on it. vLLM ignores the copy, so it must equal the base's."""
    if changed := [key for key in _copies(case) if case.true_copies.get(key) is False]:
        yield Problem(
            f"The saved {some([keys.short(key) for key in changed])} differs from the base's, and vLLM ignores it.",
            f"Check that this is the base that was trained on. If it is, {MERGE}.",
            changed,
        )


@rules.rule("unchecked", unless=["unknown-base", "unknown-architecture", "new-vocabulary", "empty-tensor"])
def uncompared_embedding(case: Case) -> Iterator[Problem]:
    """The adapter holds a copy of an embedding, and the base's weights are not at hand to compare it with."""
    if names := [key for key in _copies(case) if key not in case.true_copies]:
        yield Problem(
            f"The saved {some([keys.short(key) for key in names])} was not compared with the base's.",
            "Download the base model, or give its folder with --base.",
            names,
        )


@rules.rule("unchecked")
def unknown_quantization(case: Case) -> Iterator[Problem]:
    """The base is quantized by a method that this version of vLLM does not ship, as bitsandbytes is from 0.30 on."""
    method, known = case.base and case.base.quantization, case.target.known
    if method and known and method not in release(known).quantizations:
        yield Problem(
            f"The base is quantized with {method}, for which {case.target} has no loader of its own.",
            "Serve the adapter on the unquantized model: run `servable-lora verify` with that as --base.",
        )


@rules.rule("note")
def remote_code(case: Case) -> Iterator[Problem]:
    """The base comes with code of its own. The serve command never switches such code on for you."""
    if case.base and case.base.remote_code:
        yield Problem("The base comes with code of its own.", "If vLLM asks for it, add --trust-remote-code.")


@rules.rule("warning")
def quantized_training(case: Case) -> Iterator[Problem]:
    """The adapter was trained on a quantized base (QLoRA) and is served on an unquantized one.

    That is common and works, but the served model is close to the trained one and not the same.
    """
    if case.training and case.training.quantization and case.base and not case.base.quantization:
        yield Problem(
            f"Training used the base quantized with {case.training.quantization}, and the served base is not.",
            "Evaluate the served model: its answers can differ a little from the trained model's.",
        )
