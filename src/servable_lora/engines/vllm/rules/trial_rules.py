"""Does this release start with LoRA on this model, and does it load the adapter? Its record shows what it did."""

from servable_lora.artifacts import keys, model_config
from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.layout import Layout
from servable_lora.engines.vllm import records
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.rules import MERGE, CheckOn, Problem, Problems, Remedy, RuleGroup, Topic, module_rules, release_rules
from servable_lora.rules.coverage import missing_projections
from servable_lora.rules.smoke_rules import RUN_SMOKE_TEST
from servable_lora.text import some

rules = RuleGroup("Releases of vLLM", Topic.ARCHITECTURE)


@rules.rule("error", unless=module_rules.NO_TEXT_LORA, stops_preflight=True)
def cannot_start(check: CheckOn[Vllm]) -> Problems:
    """With `--enable-lora`, this release fails on the dummy adapter of its profile run, whatever the real one holds.

    An example is the linear attention of Qwen3.5 in vLLM 0.17 and 0.18.
    """
    trial = check.engine.trial(check.base)
    layout = check.layers.layout
    if trial is None or layout is None or check.engine.is_running:
        return

    failing = [layer for layer in trial.stops_start if _is_prepared(check, layout, layer)]
    if failing:
        names = sorted({layer.rpartition(".")[2] for layer in failing})
        yield Problem(
            f"With --enable-lora, {check.engine} does not start on this model. It fails on {some(names)}, for any "
            f"adapter ({trial.stops_start[failing[0]]}).",
            Remedy(_later_release(check), MERGE),
        )


def _is_prepared(check: CheckOn[Vllm], layout: Layout, layer: str) -> bool:
    """Whether the server's flags, or those of the printed command, give this layer room for LoRA."""
    flags = check.engine.flags
    parent, _, leaf = layer.rpartition(".")
    parts = layout.packed.get(leaf, [leaf])
    if flags and flags.target_modules is not None:
        return not {leaf, *parts}.isdisjoint(flags.target_modules)
    if layout.support(f"{parent}.{parts[0]}") == "tower":
        return flags.towers if flags else bool(check.layers.nonzero("tower"))
    return True


def _later_release(check: CheckOn[Vllm]) -> str:
    for version in records.KNOWN_VERSIONS:
        if version > check.engine.version and check.engine.in_version(version).trial(check.base) == records.Trial():
            return f"Use vLLM {version}, which does not have this fault."
    return "No later release of vLLM is known to be without this fault."


@rules.rule("unchecked", unless=[*module_rules.NO_TEXT_LORA, "cannot-start"], settled_by_parity=True)
def lora_on_encoder(check: CheckOn[Vllm]) -> Problems:
    """This release takes the model's vision or audio encoder for a part of the language model.

    The encoder's layers then get the LoRA mapping of the text. For any adapter, the profile run can fail on that.
    """
    engine = check.engine
    trial = engine.trial(check.base)
    is_left_out = engine.flags is not None and engine.flags.language_model_only
    if trial and trial.wraps_encoder and not (is_left_out or engine.is_running):
        yield Problem(
            f"{engine} prepares the model's vision or audio encoder for LoRA as if it read text, and may fail an "
            "assertion as it starts.",
            Remedy(f"{_later_release(check)} For text alone, start the server with --language-model-only.", MERGE),
        )


@rules.part_of(release_rules.unknown_architecture)
def unknown_architecture(check: CheckOn[Vllm]) -> Problems:
    if check.base and check.layers.layout and check.engine.trial(check.base) is None:
        yield Problem(
            f"Your record of {check.engine} does not say whether it starts with LoRA on {check.base.architecture}.",
            Remedy(f"Record that release again. {RUN_SMOKE_TEST}"),
        )


@rules.part_of(module_rules.missing_projection)
def missing_projection(check: CheckOn[Vllm]) -> Problems:
    """Some releases of vLLM fail on half of such a layer, such as Qwen3.5's `in_proj_qkv` without `in_proj_z`."""
    trial = check.engine.trial(check.base)
    if trial is None or not trial.not_loaded:
        return
    missing = missing_projections(check)
    if missing:
        yield module_rules.lacking_projections(check, missing, "cannot load LoRA on only a part of it")


@rules.part_of(module_rules.rejected_module, unless=["cannot-start"])
def rejected_module(check: CheckOn[Vllm]) -> Problems:
    trial = check.engine.trial(check.base)
    layout = check.layers.layout
    if trial is None or layout is None or not trial.not_loaded:
        return

    failing: set[str] = set()
    for layer, choices in trial.not_loaded.items():
        parent, _, leaf = layer.rpartition(".")
        parts = layout.packed.get(leaf, [leaf])
        if parts in choices:
            failing.update(f"{parent}.{part}" for part in parts)

    pairs = [placed.pair for placed in check.layers.placements if keys.any_layer(placed.served_name) in failing]
    if pairs:
        yield Problem(
            f"{check.engine} fails as it loads the LoRA of {module_rules.among_modules(check, pairs)}.",
            Remedy(_later_release(check), MERGE),
            keys_of(pairs),
        )


@rules.rule("unchecked", needs_config=False, settled_by_parity=True)
def newer_config(check: CheckOn[Vllm]) -> Problems:
    """transformers 5 saved the model's config, and this release requires transformers 4.

    That does not read `rope_parameters`, and takes a default for `rope_theta` without a message.
    """
    base = check.base
    architecture = check.engine.architecture(base)
    if (
        base is None
        or architecture is None
        or not (base.has_only_rope_parameters and check.engine.needs_transformers_4)
    ):
        return

    default = {"rope_type": "default", "rope_theta": architecture.default_rope_theta}
    if base.settings.get(model_config.ROPE) != default:
        yield Problem(
            f"The model's config.json has its RoPE settings only in rope_parameters. {check.engine} requires "
            "transformers 4, which may use its defaults instead.",
            Remedy("Add rope_theta and rope_scaling to config.json, or use a vLLM that takes transformers 5."),
        )
