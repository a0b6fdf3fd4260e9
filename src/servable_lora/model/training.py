"""What only the training run can know about an adapter."""

import msgspec


class Training(msgspec.Struct, frozen=True, kw_only=True):
    """The state of training when the adapter was saved."""

    step: int
    sharding: str
    """`none`, `ddp`, `zero0` to `zero3`, `fsdp1` or `fsdp2`."""
    world_size: int
    quantization: str | None = None
    """How the base was quantized for training."""
    init_lora_weights: str | None = None
    """The named method, such as PiSSA, that initialised the adapter, unless the save converted it to plain LoRA."""
    vocab_size: int | None = None
    """The rows of the trained model's input embedding."""
    token_count: int | None = None
    """The size of the tokenizer that training used."""
    unsaved_parameters: tuple[str, ...] = ()
    """Parameters that were trained but are not part of the adapter."""
    frozen_adapters: tuple[str, ...] = ()
    """Adapters that were saved with this one but not trained, such as DPO's reference. They are not judged."""
