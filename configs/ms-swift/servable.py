"""For `--external_plugins`. The callback's arguments go into this call."""

from servable_lora import register_with_swift

register_with_swift()
