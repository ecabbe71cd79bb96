"""Reading a checkpoint's `quantization_config`: Qwen's FP8, compressed-tensors, AWQ or GPTQ."""

from dspine_plugins.quantization import Quantization
from dspine_runtime.utils.json_config import Settings

from .stored_format import StoredFormat

_BLOCK = 128  # In FP8's block format, each square of this many rows and columns shares one scale.
_SMALL_INT4_GROUPS = (32, 64)

# The tensors themselves show which modules are quantised, and activations are never quantised here. So the keys on
# those two subjects are accepted and not read, as are those that record the calibration or choose another's kernels.
_QWEN_KEYS = (
    *("quant_method", "fmt", "scale_fmt", "weight_block_size", "activation_scheme", "dequantize", "expert_dtype"),
    *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "act_per_tensor", "weight_per_tensor"),
)
_COMPRESSED_KEYS = (
    *("quant_method", "config_groups", "format", "ignore", "quantization_status", "global_compression_ratio"),
    *("kv_cache_scheme", "transform_config", "sparsity_config", "version", "run_compressed", "dequantize"),
    "use_optimized_inference",
)
_GROUP_KEYS = ("weights", "targets", "format", "input_activations", "output_activations")
_WEIGHT_KEYS = (
    *("type", "num_bits", "symmetric", "strategy", "block_structure", "group_size", "actorder", "dynamic"),
    *("observer", "observer_kwargs", "scale_dtype", "zp_dtype"),
)
_GPTQ_KEYS = (
    *("quant_method", "bits", "group_size", "sym", "desc_act", "static_groups", "format", "checkpoint_format"),
    *("lm_head", "dynamic", "pack_dtype", "is_marlin_format", "modules_in_block_to_quantize", "modules_to_not_convert"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "act_group_aware", "meta", "dataset", "tokenizer"),
    *("batch_size", "pad_token_id", "model_seqlen", "block_name_to_quantize", "module_name_preceding_first_block"),
    *("cache_block_outputs", "model_name_or_path", "model_file_base_name", "backend", "max_input_length"),
    *("use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16"),
)
# In Transformers 5, AWQ's config extends GPTQ's.
_AWQ_KEYS = (*_GPTQ_KEYS, "zero_point", "version", "do_fuse", "fuse_max_seq_len", "modules_to_fuse")


def read_quantization(config: Settings) -> StoredFormat | None:
    """Return None for a checkpoint that is not quantised."""
    if not config.values.get("quantization_config"):
        return None
    options = config.section("quantization_config")
    readers = {"fp8": _read_qwen_fp8, "compressed-tensors": _read_compressed, "awq": _read_awq, "gptq": _read_gptq}
    return readers[_choice(options, "quant_method", *readers)](options)


def _read_qwen_fp8(options: Settings) -> StoredFormat:
    options.allow_only(*_QWEN_KEYS)
    options.forbid("weight_per_tensor")
    options.require("fmt", "e4m3")
    options.require("scale_fmt", "float")
    options.require("weight_block_size", [_BLOCK, _BLOCK], optional=False)
    return StoredFormat("fp8", "plain", "weight_scale_inv", group_size=_BLOCK, rows_per_scale=_BLOCK)


def _read_compressed(options: Settings) -> StoredFormat:
    options.allow_only(*_COMPRESSED_KEYS)
    options.forbid("kv_cache_scheme", "transform_config", "sparsity_config")
    groups = options.section("config_groups")
    if len(groups.values) != 1:
        options.refuse("config_groups", "must have one group")
    group = groups.section(*groups.values)
    group.allow_only(*_GROUP_KEYS)
    weights = group.section("weights")
    weights.allow_only(*_WEIGHT_KEYS)
    weights.forbid("dynamic")
    if weights.values.get("actorder") not in (None, False, "weight", "static"):
        weights.refuse("actorder", "permutes the inputs among the groups, which is not supported")
    if _choice(weights, "type", "float", "int") == "float":
        return _read_compressed_fp8(weights)

    source = group if "format" in group else options
    is_packed = _choice(source, "format", "pack-quantized", "int-quantized", "naive-quantized") == "pack-quantized"
    kind = _integer_kind(weights, "num_bits")
    if kind == "int4" and not is_packed:
        source.refuse("format", "must be pack-quantized for 4-bit weights")
    if kind == "int8":
        weights.require("symmetric", True)
    has_groups = _choice(weights, "strategy", "group", "channel") == "group"
    return StoredFormat(
        kind,
        "pack-quantized" if is_packed else "plain",
        "weight_scale",
        group_size=_group_size(weights, kind) if has_groups else None,
        has_zero_points=not weights.get("symmetric", bool, True),
    )


def _read_compressed_fp8(weights: Settings) -> StoredFormat:
    weights.require("num_bits", 8)
    weights.require("symmetric", True)
    weights.require("block_structure", [_BLOCK, _BLOCK])
    strategy = _choice(weights, "strategy", "block", "channel", "tensor")
    if strategy == "block":
        return StoredFormat("fp8", "plain", "weight_scale", group_size=_BLOCK, rows_per_scale=_BLOCK)
    return StoredFormat("fp8", "plain", "weight_scale", rows_per_scale=1 if strategy == "channel" else None)


def _read_awq(options: Settings) -> StoredFormat:
    options.allow_only(*_AWQ_KEYS)
    options.forbid("lm_head", "desc_act", "dynamic")
    options.require("bits", 4)
    options.require("zero_point", True)
    options.require("pack_dtype", "int32")
    for key in ("version", "format", "checkpoint_format"):
        if options.get(key, str, "gemm").lower() != "gemm":
            options.refuse(key, f"is {options.values[key]!r}, but only AWQ's gemm layout is supported")
    if options.values.get("backend") == "llm-awq":
        options.refuse("backend", "is 'llm-awq', but only AWQ's gemm layout is supported")
    return StoredFormat("int4", "awq", "scales", group_size=_group_size(options, "int4"), has_zero_points=True)


def _read_gptq(options: Settings) -> StoredFormat:
    options.allow_only(*_GPTQ_KEYS)
    options.forbid("lm_head", "is_marlin_format")
    options.require("pack_dtype", "int32")
    kind = _integer_kind(options, "bits")
    if kind == "int8":
        options.require("sym", True)
    group_size = _group_size(options, kind)
    if group_size and options.get("desc_act", bool, False) and not options.get("static_groups", bool, False):
        options.refuse("desc_act", "permutes the inputs among the groups, which is not supported")
    for pattern, overrides in options.get("dynamic", dict, {}).items():
        if overrides and not pattern.startswith("-:"):  # That prefix marks modules that are left unquantised.
            options.refuse("dynamic", f"gives {pattern!r} settings of its own, which is not supported")
    key = "checkpoint_format" if "checkpoint_format" in options else "format"
    is_v2 = key in options and _choice(options, key, "gptq", "gptq_v2") == "gptq_v2"
    return StoredFormat(kind, "gptq_v2" if is_v2 else "gptq", "scales", group_size=group_size, has_zero_points=True)


def _choice(options: Settings, key: str, *supported: str) -> str:
    value = options.get(key, str)
    if value not in supported:
        options.refuse(key, f"is {value!r}, but must be one of {', '.join(supported)}")
    return value


def _integer_kind(options: Settings, key: str) -> Quantization:
    bits = options.get(key, int)
    if bits not in (4, 8):
        options.refuse(key, f"is {bits}, but must be 4 or 8")
    return "int4" if bits == 4 else "int8"


def _group_size(options: Settings, kind: Quantization) -> int | None:
    """Return None for the formats' -1, which means that a group is a whole row."""
    size = options.get("group_size", int)
    if size == -1:
        return None
    small_sizes = _SMALL_INT4_GROUPS if kind == "int4" else ()
    if size not in small_sizes and (size <= 0 or size % _BLOCK):
        allowed = ", ".join(map(str, (-1, *small_sizes)))
        options.refuse("group_size", f"is {size}, but {kind} weights need {allowed} or a multiple of {_BLOCK}")
    return size
