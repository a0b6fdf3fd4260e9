"""Is the base model known, and is it the one that was trained on?"""

import re

from servable_lora.artifacts import keys, model_config
from servable_lora.artifacts.base_lookup import AdapterAsBaseError
from servable_lora.rules import MERGE, Check, Problem, Problems, Remedy, RuleGroup, Topic
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import some

rules = RuleGroup("The base model", Topic.BASE_MODEL)

_FOUR_BIT_COPY = re.compile(r"([\w.-]{1,96}/[\w.-]{1,96}?)(?:-unsloth)?-bnb-4bit", re.IGNORECASE)
_FLOAT32_ROUNDING = 1e-4
_REPEATED_ROUNDING = 0.05  # for a trainer that merges and unmerges at every step
_ROUNDING = 0.004  # one step between neighbouring values in bfloat16


@rules.rule("error")
def adapter_as_base(check: Check) -> Problems:
    """An adapter was passed as the base model. vLLM finds no config there, or fails with a `KeyError` on `lora_A`."""
    if isinstance(check.facts.base_error, AdapterAsBaseError):
        recorded = check.config.base_model_name_or_path
        hint = f" (its config says {recorded})" if recorded else ""
        yield Problem(
            f"{check.facts.base_error}. {check.engine.name} cannot start on it.",
            Remedy(
                f"Pass the model that it was trained on{hint}. "
                f"The adapter goes in {check.engine.command_line.own_name('--lora-modules')}."
            ),
        )


@rules.rule("unchecked", unless=["adapter-as-base"])
def unknown_base(check: Check) -> Problems:
    """The base model could not be found or read, so the adapter's names and shapes were not compared with it."""
    if check.facts.base_error:
        yield Problem(
            f"{check.facts.base_error}. The adapter's module names and shapes were not compared with it.",
            Remedy("Pass the base model's folder or Hub id with --base."),
        )


@rules.rule("error", unless=["unsaved-weights", "shape-mismatch"], stops_preflight=True)
def other_base_weights(check: Check) -> Problems:
    """The base model's files hold other weights than training did. The server loads the adapter on them regardless.

    Most often an earlier adapter was merged into the model before this one was trained, as in SFT followed by DPO.
    Or this is another model of the same shapes, such as the instruct version, or its folder has been overwritten.
    """
    weights = check.facts.base_weights
    if weights and weights.differing and check.base:
        examples = ", ".join(keys.short(key) for key in weights.examples)
        yield Problem(
            f"The adapter was trained on other weights than {check.base.id} has: {weights.differing} of "
            f"{weights.compared} tensors differ, by {weights.distance:.2%} ({examples}). "
            f"{check.engine.name} would apply it to the wrong model.",
            Remedy(
                "If an earlier adapter was merged before training, join the two: give the callback stack=[EARLIER], or "
                "run `servable-lora fix --stack EARLIER`. Otherwise pass the model that was trained on with --base."
            ),
        )


@rules.rule("unchecked", unless=["other-forward-pass"])
def other_active_adapter(check: Check) -> Problems:
    """Several adapters were active together in training. The server applies one to each request."""
    if check.facts.training and check.facts.training.other_active_adapters:
        names = check.facts.training.other_active_adapters
        yield Problem(
            f"Training applied this adapter together with {some(names)}. Its effect without them was not checked.",
            Remedy("To serve the model that was trained, join them with PEFT's add_weighted_adapter(), as 'cat'."),
        )


@rules.rule("error")
def changed_scale(check: Check) -> Problems:
    """Training scaled the LoRA update otherwise than the saved config says.

    PEFT saves nothing of a change through `set_scale` or `scale_layer`. It does save a `lora_alpha` that was changed
    after the layers were made, which training then never used. PEFT before 0.22 also sorts the keys of
    `alpha_pattern`, of which the first that matches a module wins.
    """
    if check.facts.training and check.facts.training.other_scales:
        module, scale = next(iter(check.facts.training.other_scales.items()))
        yield Problem(
            f"Training scaled LoRA on {module} by {scale:.4g}, and the saved config gives another scale.",
            Remedy("Correct lora_alpha or alpha_pattern in the saved config, and delete the manifest."),
        )


@rules.rule("error", unless=["other-base-weights", "shape-mismatch", "missing-module", "unmatched-module"])
def other_base_config(check: Check) -> Problems:
    """The base model's `config.json` has other settings than it had in training, such as another RoPE base."""
    base = check.base
    recorded = check.facts.recorded_base
    if not (base and recorded):
        return

    overridden = model_config.settings(check.facts.config_overrides)
    changed = model_config.changes(recorded.settings, base.settings)
    names = sorted(changed.keys() - overridden.keys())
    if base.tied_embeddings != recorded.tied_embeddings:
        names.append("tie_word_embeddings")

    if names and recorded.settings:
        yield Problem(
            f"The config of {base.id} has another {some(names)} than in training, so {check.engine.name} "
            "computes something else.",
            Remedy("Restore its config.json, or pass the model that was trained on with --base."),
        )


@rules.rule("unchecked", unless=["other-base-weights", "other-base-config", "shape-mismatch"], settled_by_parity=True)
def unchecked_base_config(check: Check) -> Problems:
    """The base model's `config.json` has gained or lost a setting since training, or names another model class."""
    base = check.base
    recorded = check.facts.recorded_base
    if not (base and recorded and recorded.settings):
        return
    if check.facts.training and check.facts.training.merged_adapters:
        return

    if base.architecture == recorded.architecture:
        names = model_config.set_in_only_one(recorded.settings, base.settings)
    elif base.modules.keys() == recorded.modules.keys():
        names = ["architectures"]
    else:  # a model's text-only and multimodal classes have different layers
        return

    if names:
        yield Problem(
            f"The config of {base.id} differs from training's in {some(names)}, and the effect of that is not known.",
            Remedy(f"Restore its config.json. {RUN_SMOKE_TEST}"),
        )


@rules.rule("error", stops_preflight=True)
def new_vocabulary(check: Check) -> Problems:
    """Training used more or fewer embedding rows than the base model has. An adapter cannot change the vocabulary.

    vLLM once read new tokens from a file named `new_embeddings`, and ignores that file from 0.12 on. From 0.36
    it takes an adapter with fewer rows, as long as every token of the tokenizer has one.
    """
    rows = check.base.vocab_size if check.base else None
    trained = _trained_rows(check)
    record = check.facts.training or check.adapter.tokenizer
    tokens = record.token_count if record else None
    token_files = [name for name in check.adapter.file_names if name.startswith("new_embeddings.")]

    if token_files:
        change = f"{token_files[0]} holds new tokens."
    elif check.base and rows and trained and not check.engine.serves_embedding_rows(check.base, trained):
        change = f"The model was trained with {trained} embedding rows, and the base model has {rows}."
    elif check.base and rows is not None and tokens and tokens > max(rows, check.base.token_count or 0):
        change = f"The adapter's tokenizer has {tokens} tokens, and the base model has {rows} embedding rows."
    else:
        return

    yield Problem(
        f"{change} {check.engine.name} cannot change the vocabulary for an adapter.",
        Remedy("Use tokens that the base model has, or save the resized model and train on it as the base.", MERGE),
    )


def _trained_rows(check: Check) -> int | None:
    if check.facts.training and check.facts.training.vocab_size:
        return check.facts.training.vocab_size

    endings = ("embed_tokens.weight", "lm_head.weight", "embed_tokens.base_layer.weight", "lm_head.base_layer.weight")
    for key, tensor in check.tensors.items():
        if key.endswith(endings) and len(tensor.shape) == 2:
            return tensor.shape[0]
    return None


def _copies(check: Check) -> list[str]:
    others = check.adapter.outside_pairs
    return [key for key, tensor in others.items() if keys.copied_module(key) and tensor.max_abs is not None]


@rules.rule("error", unless=["new-vocabulary", "empty-tensor", "other-base-weights"])
def changed_embedding(check: Check) -> Problems:
    """PEFT saves a copy of an embedding that has LoRA on it. The server ignores it, so it must equal the base's."""
    changed = [key for key in _copies(check) if check.evidence.equals_base.get(key) is False]
    if changed:
        yield Problem(
            f"The saved {some([keys.short(key) for key in changed])} differs from the base model's. "
            f"{check.engine.name} ignores the saved one.",
            Remedy("Check that this is the base model that was trained on.", MERGE),
            changed,
        )


@rules.rule(
    "unchecked",
    unless=["unknown-base", "unknown-architecture", "new-vocabulary", "empty-tensor"],
    settled_by_parity=True,
)
def uncompared_embedding(check: Check) -> Problems:
    """The adapter holds a copy of an embedding, and the base model's weights are not on this machine to compare."""
    names = [key for key in _copies(check) if key not in check.evidence.equals_base]
    if names:
        yield Problem(
            f"The saved {some([keys.short(key) for key in names])} was not compared with the base model's, which "
            f"{check.engine.name} uses instead.",
            Remedy("Download the base model, or pass its folder with --base."),
            names,
        )


def _drift(check: Check, *, by_rounding: bool) -> str | None:
    """Describe how far the base weights changed in training, if `by_rounding` matches the size of that change."""
    training = check.facts.training
    if not (training and training.base_drift):
        return None

    if not training.base_in_16_bits:
        limit = _FLOAT32_ROUNDING
    elif training.merges_for_generation:
        limit = _REPEATED_ROUNDING
    else:
        limit = _ROUNDING

    is_rounding = training.base_drift < limit
    if is_rounding != by_rounding:
        return None
    return (
        f"The frozen base weights changed by {training.base_drift:.2%} during training, and {check.engine.name} serves "
        "the adapter on the original ones."
    )


@rules.rule("warning")
def base_drift(check: Check) -> Problems:
    """The base weights gained rounding errors during training, so the served model is only close to the trained one.

    That happens in 16 bits each time the adapter is merged and unmerged, as TRL 0.x does to generate with vLLM.
    """
    message = _drift(check, by_rounding=True)
    if message:
        yield Problem(
            f"{message} Merging and unmerging an adapter leaves such rounding errors.",
            Remedy("Evaluate the served model. To avoid it, upgrade TRL, or load the base model in float32."),
        )


@rules.rule("unchecked", unless=["other-forward-pass"], settled_by_parity=True)
def changed_base(check: Check) -> Problems:
    """The base weights changed during training by more than rounding, as when ReLoRA merges an adapter into them."""
    message = _drift(check, by_rounding=False)
    if message:
        yield Problem(
            f"{message} The effect of that was not checked.",
            Remedy("If the change was intended, call PEFT's merge_and_unload() and save the result as a full model."),
        )


@rules.rule("note")
def remote_code(check: Check) -> Problems:
    """The base model comes with custom code. The serve command never allows such code for you."""
    if check.base and check.base.remote_code:
        yield Problem(
            "The base model comes with custom code, which the serve command does not allow.",
            Remedy(f"If {check.engine.name} asks for it and you trust it, add --trust-remote-code."),
        )


@rules.rule("unchecked", settled_by_parity=True)
def unquantized_base(check: Check) -> Problems:
    """The base model's config says that it is quantized, and its weights are not.

    That is usually a model that was dequantized or merged, and then saved with its old config.
    """
    if check.base and check.base.lacks_quantized_weights:
        yield Problem(
            f"The config of {check.base.id} names the quantization {check.base.quantization}, but its weights are not "
            f"quantized. {check.engine.name} may fail to load it, or load it wrongly.",
            Remedy("Remove quantization_config from its config.json."),
        )


@rules.rule("unchecked", settled_by_parity=True)
def base_vocab_size(check: Check) -> Problems:
    """The base model's `vocab_size` is not the number of its embedding's rows. Few models can be loaded like that."""
    base = check.base
    if base and base.config_vocab_size not in (None, base.vocab_size):
        yield Problem(
            f"The config of the base model has vocab_size {base.config_vocab_size}, but its embedding has "
            f"{base.vocab_size} rows. {check.engine.name} may fail to start.",
            Remedy("Use the config.json that was saved with these weights."),
        )


@rules.rule("warning")
def four_bit_base(check: Check) -> Problems:
    """The adapter names a `-bnb-4bit` copy as its base, which Unsloth loads in place of the model that was asked for.

    The adapter is usually served on the 16-bit model. Unsloth has that under the same name, without the ending.
    """
    base_id = check.base.id if check.base else check.config.base_model_name_or_path
    copy = _FOUR_BIT_COPY.fullmatch(base_id or "")
    if copy:
        yield Problem(
            f"The adapter was trained in 4 bits, on {copy[0]}. That is a quantized copy of {copy[1]}.",
            Remedy(f"To serve it on the 16-bit model, pass --base {copy[1]}, and evaluate the result."),
        )


@rules.rule("warning", unless=["unquantized-base"])
def quantized_training(check: Check) -> Problems:
    """The base model is quantized in training (QLoRA) and not on the server, or on the server and not in training.

    That is common and works, but the served model is only close to the trained one.
    """
    if check.base is None:
        return

    trained = check.facts.training.quantization if check.facts.training else check.base.quantization
    if not trained and _FOUR_BIT_COPY.fullmatch(check.config.base_model_name_or_path or ""):
        trained = "bitsandbytes"
    served = check.base.quantization or check.engine.quantization
    recorded = check.facts.recorded_base.quantization if check.facts.recorded_base else None

    if trained and not served:
        difference = f"The base model was quantized with {trained} for training, and the served one is not."
    elif served and served not in (trained, recorded):
        difference = f"The served base model is quantized with {served}, and the one in training was not."
    else:
        return

    yield Problem(
        f"{difference} Its answers can differ a little from the trained model's.", Remedy("Evaluate the served model.")
    )
