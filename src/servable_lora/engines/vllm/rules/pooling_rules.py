"""Does vLLM give the trained scores or vectors? It serves reward, classification and embedding models by pooling."""

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_model import BaseModel, input_embedding
from servable_lora.engines.vllm import pooling_flags
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.rules import (
    CheckOn,
    Conversion,
    Fix,
    Problem,
    Problems,
    Remedy,
    RuleGroup,
    Topic,
    variant_rules,
)
from servable_lora.rules.file_rules import recover_weights
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import shell_command

rules = RuleGroup("Reward, classification and embedding models", Topic.FEATURES)

_LATER_VERSION = "Serve it with vLLM 0.31 or later."
_VERBS = {"generate": "generates", "classify": "classifies", "embed": "embeds"}


def _start_with_flags(check: CheckOn[Vllm]) -> Remedy:
    flags = pooling_flags.required(check.engine, [check]) or ["--runner", "pooling", "--convert", "classify"]
    return Remedy(f"Start the server with {shell_command(flags)}.")


def _served_task(check: CheckOn[Vllm]) -> str | None:
    flags = check.engine.flags
    if flags is None or check.base is None:
        return None
    return pooling_flags.served_task(flags, check.base)


@rules.rule("error")
def value_head(check: CheckOn[Vllm]) -> Problems:
    """LLaMA-Factory saves a reward model's head in a file of its own, `value_head.safetensors`, which vLLM ignores."""
    if not check.facts.value_head or check.task.kind != "classify" or check.adapter.heads:
        return

    remedy = Remedy(_LATER_VERSION)
    if check.engine.serves_pooling_adapters:
        remedy = Remedy(fix=Fix(Conversion.VALUE_HEAD))
    yield Problem(
        f"This is a reward model whose head is in a separate file. {check.engine} ignores it, and gives no scores.",
        remedy,
    )


@rules.rule("error", unless=["unsaved-weights"], stops_preflight=True)
def unsaved_head(check: CheckOn[Vllm]) -> Problems:
    """The model in training had a new classification head, which PEFT saves only if `task_type` is `SEQ_CLS`."""
    trained_to_classify = check.facts.training is not None and check.facts.training.task == "classify"
    if trained_to_classify and check.task.kind == "generate" and not check.facts.is_merged:
        yield Problem(
            "The model in training classifies text, and its head is not part of the adapter or of the base model.",
            Remedy('Set task_type="SEQ_CLS" in the LoraConfig.'),
        )


@rules.part_of(variant_rules.classification_head, unless=["saved-module", "value-head", "empty-tensor"])
def classification_head(check: CheckOn[Vllm]) -> Problems:
    """On vLLM, the head is missing, does not fit the model, or has no place on the given server."""
    heads = check.adapter.heads
    if heads:
        fault = _head_fault(check)
        if fault:
            reason, remedy = fault
            yield Problem(f"{reason} {check.engine} rejects the adapter.", remedy, list(heads))
        return

    if check.config.task_type == "CAUSAL_LM":  # such a model has no head that could have been lost
        return
    listed = set(check.config.modules_to_save or ()) & set(keys.HEADS)
    if listed and not any(_holds_module(check, name) for name in listed):
        yield Problem(
            "The config lists a classification head in modules_to_save, and the weights file does not hold it.",
            recover_weights(check),
        )


def _holds_module(check: CheckOn[Vllm], name: str) -> bool:
    return any(f".{name}." in key for key in check.tensors)


def _head_fault(check: CheckOn[Vllm]) -> tuple[str, Remedy] | None:
    """Return the first reason for which vLLM rejects the adapter's head, with its remedy, or None if there is none."""
    engine = check.engine
    config = check.config
    heads = check.adapter.heads

    shapes = {key.rpartition(".")[2]: tensor.shape for key, tensor in heads.items()}
    name, *other_names = {key.split(".")[-2] for key in heads}
    if other_names or len(shapes) < len(heads):
        remedy = Remedy("Train one head, or merge the adapter with PEFT's merge_and_unload().")
        return "The adapter holds several classification heads.", remedy
    if not engine.serves_pooling_adapters:
        return "The adapter holds a classification head.", Remedy(_LATER_VERSION)

    is_implied = engine.implies_classification_heads and config.task_type in ("SEQ_CLS", "TOKEN_CLS")
    if name not in (config.modules_to_save or ()) and not is_implied:
        return f"The config does not list the head {name}.", Remedy(f'Set modules_to_save to ["{name}"] in it.')

    weight_shape = shapes.get("weight", ())
    bias_fits = "bias" not in shapes or shapes["bias"] == weight_shape[:1]
    if len(weight_shape) != 2 or not bias_fits:
        return "The classification head's weights are not whole.", recover_weights(check)
    if _served_task(check) not in (None, "classify"):
        return "The adapter holds a classification head, and the server does not classify.", _start_with_flags(check)

    base = check.base
    if base is None or check.task.kind != "classify":
        return None

    labels, inputs = weight_shape
    own_name, own_inputs = _own_head(base)
    if name != own_name or own_inputs not in (None, inputs):
        return (
            f"The head is {name} with {inputs} inputs, and the model's is {own_name} with {own_inputs}.",
            Remedy("Pass the model that was trained on with --base."),
        )
    if engine.flags:
        limit = pooling_flags.label_limit(engine.flags, base)
        if labels > limit:
            return f"The head has {labels} labels, and the server allows {limit}.", _start_with_flags(check)
    return None


def _own_head(base: BaseModel) -> tuple[str, int | None]:
    """Return the name of the model's own head and its number of inputs.

    To a model that generates text, vLLM adds a head named `score`.
    """
    name = next((head for head in keys.HEADS if head in base.modules), keys.HEADS[0])
    size = base.modules.get(name) or base.modules.get(input_embedding(base.modules) or "")
    inputs = size[1] if isinstance(size, tuple) else None
    return name, inputs


@rules.rule("error", unless=["classification-head", "invalid-flag"], server_setting=True)
def missing_pooling_flag(check: CheckOn[Vllm]) -> Problems:
    """The given server has another task than the adapter, or makes a text's vector in another way than training did.

    vLLM ignores the sentence-transformers files in an adapter's folder, and goes by those of the base model.
    """
    flags = check.engine.flags
    base = check.base
    task = check.task
    served = _served_task(check)
    if flags is None or base is None or served not in _VERBS or task.kind == "other":
        return
    if task.kind == "generate" and not (base.pooling and pooling_flags.required(check.engine, [check])):
        return

    if served != task.kind:
        message = f"The adapter is for a model that {_VERBS[task.kind]} text, and the server {_VERBS[served]} it."
        yield Problem(message, _start_with_flags(check))
    elif task.pooling:
        served_type = pooling_flags.served_pooling_type(flags, base)
        if served_type not in (None, task.pooling.type):
            yield Problem(
                f"Training pooled the tokens by {task.pooling.type}, and the server does so by {served_type}.",
                Remedy(f'Start the server with --pooler-config \'{{"pooling_type": "{task.pooling.type}"}}\'.'),
            )


@rules.part_of(variant_rules.pooling_task, unless=["saved-module"])
def pooling_task(check: CheckOn[Vllm]) -> Problems:
    """On vLLM, an example is a model that classifies each token."""
    if check.task.kind != "other":
        return

    if check.facts.value_head == "unknown" and check.config.task_type != "SEQ_CLS":
        advice = (
            "For a reward model, set task_type to SEQ_CLS in the config and run `servable-lora fix`. For a model "
            "from PPO, move the value head's file out of the folder."
        )
    else:
        advice = "Start vLLM with --runner pooling, and compare its output with the trained model's."
    yield Problem(f"What vLLM does with this adapter is not known: {check.task.reason}.", Remedy(advice))


@rules.rule("unchecked", unless=["saved-module", "classification-head", "value-head"], settled_by_parity=True)
def unchecked_pooling(check: CheckOn[Vllm]) -> Problems:
    """How this version or this server pools the tokens of a text is not known. Versions before 0.31 were not run."""
    flags = check.engine.flags
    base = check.base
    task = check.task
    if task.kind in ("classify", "embed") and not check.engine.serves_pooling_adapters:
        message = f"It is not known whether {check.engine} applies LoRA to a model that {_VERBS[task.kind]} text."
        yield Problem(message, Remedy(RUN_SMOKE_TEST))
    elif flags and base and task.pooling and pooling_flags.served_pooling_type(flags, base) is None:
        yield Problem("It is not known how the server pools this model's tokens by default.", _start_with_flags(check))


@rules.rule("unchecked")
def unknown_pooling(check: CheckOn[Vllm]) -> Problems:
    """No file shows how training made one vector of a text's tokens, and no flag of the server says it."""
    flags = check.engine.flags
    is_chosen = flags is not None and ("pooling_type" in flags.pooler or "seq_pooling_type" in flags.pooler)
    if check.task.kind == "embed" and check.task.pooling is None and not is_chosen:
        yield Problem(
            "No modules.json shows whether training used the last token, the first one or the mean.",
            Remedy(
                """Say which among the server's flags, as in --pooler-config '{"pooling_type": "MEAN"}'. They go in """
                "--vllm-args, or for `servable-lora serve` after `--`."
            ),
        )


@rules.rule("error", unless=["saved-module", "classification-head"], server_setting=True)
def score_before_eos(check: CheckOn[Vllm]) -> Problems:
    """transformers scores the last token that is no padding, and vLLM the last token.

    Those differ if a text ends with the EOS token and that is also the padding token, as TRL sets it for a tokenizer
    that has none. The printed command has a chat template that leaves out a final EOS. This is reported if the given
    server's template ends with one, or if the tokenizer adds one to every text.
    """
    cause = "The EOS token is also the padding, so training scored the token before a final EOS. vLLM scores the EOS"
    flags = check.engine.flags
    template_without_eos = check.evidence.prompts.scoring_template
    is_plain_text = check.facts.prompt is not None and check.facts.prompt.is_plain_text
    if flags and template_without_eos and flags.value("--chat-template") != template_without_eos and not is_plain_text:
        yield Problem(
            f"{cause} with which the server's chat template ends.",
            Remedy("Start the server with the --chat-template that `servable-lora verify` prints."),
        )
    if check.evidence.prompts.appends_eos:
        yield Problem(
            f"{cause} that the tokenizer adds to every text.",
            Remedy("Train with a padding token of its own, or start the server with a --tokenizer that adds no EOS."),
        )


@rules.rule("note")
def embedded_as_chat(check: CheckOn[Vllm]) -> Problems:
    """If the tokenizer has a chat template, sentence-transformers puts every text into it. vLLM's `input` does not.

    The callback writes a tokenizer with which it does. Without that one, the printed request has `messages`.
    """
    if check.needs_messages:
        yield Problem(
            "Training put each text into the chat template, so requests must give their text in `messages`.",
            Remedy('Send it to /v1/embeddings as "messages": [{"role": "user", "content": TEXT}].'),
        )


@rules.rule("error", unless=["classification-head", "missing-pooling-flag", "value-head"], server_setting=True)
def pooling_activation(check: CheckOn[Vllm]) -> Problems:
    """By default the given server turns raw scores into probabilities, or normalizes vectors unlike training."""
    flags = check.engine.flags
    base = check.base
    task = check.task
    if flags is None or base is None:
        return
    if not task.raw_scores and not task.pooling:
        return

    wanted = task.pooling is not None and task.pooling.normalized
    default = base.pooling.normalized if base.pooling else True
    if flags.pooler.get("use_activation", default) == wanted:
        return

    if not task.pooling:
        effect = "applies a softmax or a sigmoid to the scores"
    elif wanted:
        effect = "does not normalize the vectors"
    else:
        effect = "normalizes the vectors"
    yield Problem(
        f"Unlike the trained model, the server {effect}.",
        Remedy(f'Start the server with "use_activation": {str(wanted).lower()} in --pooler-config.'),
    )
