"""LLaMA-Factory imports torchaudio, whose usual build does not load beside the CPU build of torch."""
