"""PEFT's LoRA adapters, which are merged into their base as its tensors are read."""
