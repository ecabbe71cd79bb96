"""Quantised copies of a checkpoint. The compressed-tensors library rounds and packs the weights of every format."""

import re

import pytest
import torch

from .kit import edited

_AWQ_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]  # The output that each nibble of a word holds.


def quantized_copies(source, folder, layout, *, ignore="^$", **weight_options):
    """Return the folders of a quantised copy and of its dequantised weights.

    `layout` is "awq", "gptq", "gptq_v2" or a format of compressed-tensors, whose options `weight_options` are.
    Projections that match `ignore` stay as they are.
    """
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weight_options))
    is_compressed_tensors = layout.endswith("-quantized")
    compressor = BaseCompressor.get_value_from_registry(layout if is_compressed_tensors else "pack-quantized")
    dequantized = {}

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"_proj\w*\.weight$", name)]:
            if re.search(ignore, name):
                continue
            state = _calibrated(tensors.pop(name).float(), scheme.weights)
            stored = compressor.compress(state, scheme)
            dequantized[name] = compressor.decompress(stored, scheme)["weight"].float().contiguous()
            if not is_compressed_tensors:
                stored = _repacked(stored, state["weight_zero_point"], layout, scheme.weights)
            tensors |= {name.removesuffix("weight") + key: value.contiguous() for key, value in stored.items()}

    options = _compressed_config(scheme, layout) if is_compressed_tensors else _gptq_config(scheme.weights, layout)
    return (
        edited(source, folder / "quantized", lambda config: config.update(quantization_config=options), quantize),
        edited(source, folder / "dequantized", weights=lambda tensors: tensors.update(dequantized)),
    )


def _calibrated(weight, arguments):
    """Take each group's range as it is. The scales are rounded to 16 bits, as published ones are."""
    from compressed_tensors.quantization.utils import calculate_qparams

    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % rows))
    groups = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales, zero_points = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments)
    return {"weight": weight, "weight_scale": scales.half().float(), "weight_zero_point": zero_points}


def _compressed_config(scheme, layout):
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    return config.model_dump(mode="json")


def _gptq_config(arguments, layout):
    """Transformers supplies the keys, for AWQ too."""
    from transformers import AwqConfig, GPTQConfig

    sizes = {"bits": arguments.num_bits, "group_size": arguments.group_size or -1}
    config = AwqConfig(**sizes) if layout == "awq" else GPTQConfig(**sizes, sym=arguments.symmetric, format=layout)
    return config.to_dict()


def _repacked(stored, zero_points, layout, arguments):
    """Rewrite a pack-quantized projection in the layout of AWQ or GPTQ."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    bits = arguments.num_bits
    scales = stored["weight_scale"].T.half()
    if layout == "awq":
        values = unpack_from_int32(stored["weight_packed"], bits, stored["weight_shape"])
        qweight, qzeros = (
            pack_to_int32(each.T.unflatten(1, (-1, 8))[..., _AWQ_OUTPUTS].flatten(1), bits)
            for each in (values, zero_points)
        )
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    _, inputs = stored["weight_shape"].tolist()
    qzeros = pack_to_int32(zero_points.T, bits)
    if layout == "gptq":
        qzeros -= sum(1 << shift for shift in range(0, 32, bits))
    g_idx = torch.arange(inputs, dtype=torch.int32) // (arguments.group_size or inputs)
    return {"qweight": stored["weight_packed"].T, "qzeros": qzeros, "scales": scales, "g_idx": g_idx}
