"""Working out a `GenericConfig` from a checkpoint's config, before any weight is read."""

import itertools
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from dspine_runtime.utils.json_config import Settings

from .attention import cache_shape
from .config import TensorLayout
from .family import find_family, freeze_rope, longest_context, summarize
from .tracing import AttentionCall, Trace, UnsupportedModel

_SAVED_BUFFERS = r"rotary_emb\.inv_freq$"  # Old versions of Transformers saved the RoPE frequencies.


@torch.inference_mode(False)
@torch.no_grad()
def describe(config: Settings) -> dict[str, Any]:
    """Return the fields of a `GenericConfig` in a form that suits JSON, or refuse the model."""
    model_class, text = find_family(config)
    try:
        with torch.device("meta"):
            model = model_class(text).eval()
        freeze_rope(model)
        trace = Trace(model)
        layers_path = _find_layers(model, trace)
        layouts = _layouts(model)
    except UnsupportedModel as error:
        config.refuse("architectures", f"names {model_class.__name__}, which {error}")
    except Exception as error:  # A family's own code can fail in any way.
        problem = f"which cannot run with another attention function, or with this config ({summarize(error)})"
        config.refuse("architectures", f"names {model_class.__name__}, {problem}")

    max_positions, shortened_by = longest_context(config, text)
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    widest = max(trace.attention, key=lambda call: call.kv_heads * call.head_dim)
    intermediate = text.to_dict().get("intermediate_size")
    return {
        "vocabulary": vocabulary,
        "hidden": hidden,
        "intermediate": intermediate if isinstance(intermediate, int) else 4 * hidden,
        "heads": widest.heads,
        "kv_heads": widest.kv_heads,
        "head_dim": _slot_head_dim(widest, trace.attention),
        "windows": [call.window for call in trace.attention],
        "tied": model.get_output_embeddings().weight is model.get_input_embeddings().weight,
        "max_positions": max_positions,
        "shortened_by": shortened_by,
        "layers_path": layers_path,
        "layouts": layouts,
        "ignored_tensors": [_SAVED_BUFFERS, *sorted(model._keys_to_ignore_on_load_unexpected or ())],
        "variant_operators": trace.variant_operators,
    }


def _slot_head_dim(widest: AttentionCall, calls: list[AttentionCall]) -> int:
    """Return the least head size with which the KV heads of `widest` make a slot that every layer can fill."""
    for size in itertools.count(widest.head_dim):
        if all(cache_shape(call.heads, call.kv_heads, call.head_dim, widest.kv_heads * size) for call in calls):
            break
    return size


def _find_layers(model: Any, trace: Trace) -> str:
    """Return the name of the list of decoder layers, each of which must attend exactly once."""
    if not trace.attention:
        raise UnsupportedModel("never calls the attention function, so it is recurrent or has attention of its own")
    lists = (name for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    path = next(name for name in lists if trace.attention_modules[0].startswith(f"{name}."))
    attending = [int(name.removeprefix(f"{path}.").split(".")[0]) for name in trace.attention_modules]
    if attending != list(range(len(model.get_submodule(path)))):
        raise UnsupportedModel("has layers that do not call the attention function exactly once, as recurrent ones")
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d):
            raise UnsupportedModel(f"has a convolution over the tokens in {name}, as recurrent layers do")
    if trace.counts_positions:
        raise UnsupportedModel(f"counts positions itself in {trace.counts_positions[0]}, as if for one sequence")
    return path


def _layouts(model: Any) -> list[TensorLayout]:
    """Tensors may be named as Transformers saves them, as it holds them, or as it saves the model without a head."""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    table_names = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    tensors = model.state_dict()
    tables = [{name: tensors.pop(name)} for name in table_names]
    embedding_shape, head_shape = (tensor.shape for table in tables for tensor in table.values())
    if embedding_shape != head_shape:
        raise UnsupportedModel("has a head whose shape is not that of its embedding")

    def layout(embedding: dict[str, Any], head: dict[str, Any], others: dict[str, Any], drop: str = "") -> TensorLayout:
        shapes = {name.removeprefix(drop): tuple(tensor.shape) for name, tensor in others.items()}
        return TensorLayout(next(iter(embedding)).removeprefix(drop), next(iter(head)), shapes)

    embedding, head, others = (revert_weight_conversion(model, dict(part)) for part in (*tables, tensors))
    return [
        layout(embedding, head, others),
        layout(tables[0], tables[1], tensors),
        layout(embedding, head, others, drop=f"{model.base_model_prefix}."),
    ]
