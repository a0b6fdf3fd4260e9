"""The rules about what SGLang implements and how it is started."""
