"""Converting SmolLM2, or Granite's mixture of experts, to llama.cpp's format."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
from torch import Tensor

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.checkpoints.target import TargetCheckpoint


def write_gguf(path: Path, weights: str, model: str) -> int:
    """Write a model with matrices of the type `weights`, and return the bytes of them that one token reads."""
    checkpoint = Checkpoints.open(model, None).target
    moe = checkpoint.config.decoder.moe
    writer = gguf.GGUFWriter(path, "granitemoe" if moe else "llama")
    _add_sizes(writer, checkpoint)
    _add_tokenizer(writer, checkpoint)
    bytes_read = 0
    for name, tensor in _tensors(checkpoint):
        is_exact = tensor.dim() == 1 or "ffn_gate_inp" in name  # llama.cpp keeps norms and routers in float32.
        kind = gguf.GGMLQuantizationType["F32" if is_exact else weights]
        data = gguf.quantize(tensor.contiguous().numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        bytes_read += data.nbytes * moe.top_k // moe.experts if moe and tensor.dim() == 3 else data.nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return bytes_read


def _add_sizes(writer: gguf.GGUFWriter, checkpoint: TargetCheckpoint) -> None:
    config = checkpoint.config.decoder
    settings = checkpoint.files.config
    writer.add_context_length(checkpoint.config.max_positions)
    writer.add_embedding_length(config.hidden)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(settings.positive("intermediate_size"))
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(settings.get("rms_norm_eps", float))
    writer.add_rope_freq_base(settings.get("rope_theta", float))
    if config.moe:
        writer.add_expert_count(config.moe.experts)
        writer.add_expert_used_count(config.moe.top_k)
        writer.add_attention_scale(settings.get("attention_multiplier", float))
        writer.add_embedding_scale(settings.get("embedding_multiplier", float))
        writer.add_residual_scale(settings.get("residual_multiplier", float))
        writer.add_logit_scale(settings.get("logits_scaling", float))


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: TargetCheckpoint) -> None:
    """The benchmarks send token ids, so the pre-tokenizer is never used."""
    tokenizer = json.loads((checkpoint.files.folder / "tokenizer.json").read_bytes())
    bpe = tokenizer["model"]
    token_ids = bpe["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(token_ids, key=token_ids.get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]])
    writer.add_eos_token_id(checkpoint.end_tokens[0])


def _tensors(checkpoint: TargetCheckpoint) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in float32, with llama.cpp's name and layout."""
    config = checkpoint.config.decoder
    architecture = gguf.MODEL_ARCH.GRANITE_MOE if config.moe else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, config.layers)
    for name in checkpoint.config.tensor_shapes():
        tensor = checkpoint.files.tensor(name).float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp's RoPE pairs adjacent channels.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if config.moe and name.endswith(config.moe.stacked_gate_up):
            layer = name.split(".")[2]
            yield from zip((f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up")), tensor.chunk(2, 1))
        else:
            yield names.get_name(name, (".weight",)), tensor
