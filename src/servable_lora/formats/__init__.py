"""File formats: safetensors headers, restricted pickles, JSON and tokenizer files. Nothing here needs torch."""
