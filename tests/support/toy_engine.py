"""A third engine, whole in one file. Run as a program, it is `servable-lora` with that engine registered."""

from functools import cached_property

from packaging.version import Version

from servable_lora.artifacts.layout import Layout
from servable_lora.engines import registry
from servable_lora.engines.launcher import Launcher
from servable_lora.engines.rule_book import with_shared_rules
from servable_lora.formats.command_line import CommandLine, Flag, ParsedFlags
from servable_lora.rules import EngineModel, Problem, Remedy, RuleGroup, Topic
from servable_lora.rules.engine_model import Releases

HIGHEST_RANK = 8
_LAYERS = [*(f"self_attn.{letter}_proj" for letter in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]

rules = RuleGroup("Adapters in Toy", Topic.FEATURES)


@rules.rule("error")
def toy_rank(check):
    """Toy serves only small adapters."""
    if check.config.max_rank > HIGHEST_RANK:
        yield Problem(f"Toy rejects a rank above {HIGHEST_RANK}.", Remedy("Train with a lower rank."))


class Toy(EngineModel):
    key = "toy"
    name = "Toy"
    releases = Releases([Version("1.0.0")], [Version("1.0.0")])
    command_line = CommandLine("Toy", model_flags=("--model",), secret_flags=())
    rule_groups = with_shared_rules(rules)

    @cached_property
    def flags(self):
        if self.options is None:
            return None
        return ParsedFlags(self.command_line, self.options, {"--enable-lora": Flag(takes="0")})

    def layout(self, base, *, pooling=False):
        return Layout(modules={"applied": [f"model.layers.*.{name}" for name in _LAYERS]})


class ToyLauncher(Launcher):
    def required_flags(self, checks):
        return ["--enable-lora"]

    def serve_command(self, adapters, *, portable=False):
        entries = [f"{adapter.name}={adapter.path}" for adapter in adapters]
        return ["toy", "--model", adapters[0].check.base.id, "--enable-lora", "--adapters", *entries]


if __name__ == "__main__":
    registry.register("toy", "Toy", lambda: registry.Engine(Toy, ToyLauncher))

    from servable_lora.cli import app

    app()
