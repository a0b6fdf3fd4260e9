"""The last two stages: the settings of a request that has none, and where the answer stops."""

from collections.abc import Mapping

from servable_lora.artifacts.stages import Stage
from servable_lora.comparison.trained import TrainedSide
from servable_lora.engines.compared_model import ComparedModel, Sampling, sampling_in


def compare_sampling(trained: TrainedSide, other: ComparedModel) -> Stage:
    check = trained.check
    options = check.engine.prompt_options
    config = trained.generation_config
    if check.task.kind != "generate":
        return Stage("sampling", "not-compared", "The model does not generate text.")
    if options and options.chooses_sampling and not trained.reference.is_thorough:
        return Stage("sampling", "not-compared", "The server's flags choose the settings.")
    if config is None:
        return Stage("sampling", "not-compared", "The base model's generation config is not on this machine.")

    stated = sampling_in(config)
    differing = other.other_sampling(stated)
    if differing is None:
        return Stage("sampling", "not-compared", f"The {other.subject} does not show its settings.")
    if not differing:
        return Stage("sampling", "same", "" if stated else "The generation config states no settings.")

    is_greedy_in_transformers = not config.get("do_sample")
    if is_greedy_in_transformers and other.other_sampling({**stated, "temperature": 0}) == {}:
        return Stage("sampling", "same", "Both choose the likeliest token.")

    remedy = other.remedies.get("sampling", "")
    if not trained.reference.is_thorough:
        remedy += f" If you want it so, pass the server's flags with --{check.engine.key}-args."
    return Stage("sampling", "differs", _in_words(differing, stated), remedy)


def _in_words(differing: Mapping[str, float | None], stated: Sampling) -> str:
    gets = []
    has = []
    for name, value in differing.items():
        gets.append(f"another {name}" if value is None else f"{name} {value:g}")
        has.append(f"{name} {stated[name]:g}" if name in stated else f"no {name}")
    return (
        f"A request without settings gets {', '.join(gets)}. "
        f"The trained model's generation config has {', '.join(has)}."
    )


def compare_stop(trained: TrainedSide, other: ComparedModel) -> Stage:
    if trained.check.task.kind != "generate":
        return Stage("stop", "not-compared", "The model does not generate text.")
    token = trained.stop_token if trained.is_known else None
    if token is None:
        return Stage("stop", "not-compared", "It is not known with which token training ended an answer.")

    stops = other.stops_at(token, trained.stop_token_id)
    if stops is None:
        return Stage("stop", "not-compared", f"The {other.subject} does not show whether it stops at {token}.")
    if stops:
        return Stage("stop", "same", f"At {token}.")
    detail = f"Training ended answers with {token}, and the {other.subject} does not stop there."
    return Stage("stop", "differs", detail, other.remedies.get("stop", ""))
