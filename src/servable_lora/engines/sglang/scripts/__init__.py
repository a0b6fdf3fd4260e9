"""Run by the interpreter that has SGLang."""
