"""ms-swift: a file for `--external_plugins` calls `register_with_swift`, and `--callbacks servable_lora` uses it."""

from typing import Any

from swift.callbacks import callbacks_map

from servable_lora.errors import UsageError
from servable_lora.training.callback import ServableLoRA
from servable_lora.training.integrations.entry import ENTRY, arguments_from
from servable_lora.training.run_info import Framework


def register_with_swift(**arguments: Any) -> None:
    """Offer the callback to ms-swift under the name `servable_lora`. The arguments are those of `ServableLoRA`."""
    checked = arguments_from(arguments) or {}
    ServableLoRA(**checked)  # so that a wrong one is reported before the model is loaded

    def create(_args: object, trainer: object) -> ServableLoRA:
        if type(trainer).__name__ == "PPOTrainer":
            raise UsageError(
                f"ms-swift's PPO trainer does not run callbacks. Leave {ENTRY} out of --callbacks, and run "
                "`servable-lora verify` on the output folder."
            )
        callback = ServableLoRA(**checked)
        callback._run.framework = Framework(
            add_lora=f"Pass --tuner_type lora, or leave {ENTRY} out of --callbacks.",
            train_anyway='To train anyway, give register_with_swift() preflight="warn".',
        )
        return callback

    callbacks_map[ENTRY] = create
