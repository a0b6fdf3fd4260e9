"""Getting whole adapter tensors from a model that is split between ranks."""
