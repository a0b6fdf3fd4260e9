"""What a vLLM server does with an adapter, given its version and flags."""
