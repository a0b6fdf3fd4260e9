"""The rules about what vLLM implements and how it is started."""
