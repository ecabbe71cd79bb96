"""Checking the tensors of a quantised checkpoint."""

import torch

from dspine_runtime.config.decoder import Shapes
from dspine_runtime.config.stored_format import Header, StoredFormat

from .files import ModelFiles


def check_quantized(files: ModelFiles, stored: StoredFormat, required: Shapes, optional: Shapes) -> None:
    """Do the work of `ModelFiles.check`, given the shapes that the model would have without quantisation."""
    shapes = dict(required)
    needed: dict[str, Header] = {}
    allowed: dict[str, Header] = {}
    for module in _quantized_modules(files, stored, required):
        outputs, inputs = shapes.pop(f"{module}.weight")
        if inputs % stored.input_multiple:
            problem = f"does not divide the {inputs} inputs of {module} evenly, into parts of {stored.input_multiple}"
            files.config.refuse("quantization_config", problem)
        needed |= {f"{module}.{name}": each for name, each in stored.required_tensors(outputs, inputs).items()}
        allowed |= {f"{module}.{name}": each for name, each in stored.optional_tensors(outputs, inputs).items()}
    files.check(
        shapes | {name: header.shape for name, header in needed.items()},
        {**optional, **{name: header.shape for name, header in allowed.items()}},
        {name: header.dtypes for name, header in (needed | allowed).items()},
    )
    for name in allowed:
        if name in files and name not in required:
            _check_has_no_effect(files, stored, name)


def _quantized_modules(files: ModelFiles, stored: StoredFormat, shapes: Shapes) -> list[str]:
    """A projection is quantised if it has scales. If none has, all are listed, so that the error names the scales."""
    projections = [name.removesuffix(".weight") for name in shapes if "_proj" in name and name.endswith(".weight")]
    return [module for module in projections if f"{module}.{stored.scale_name}" in files] or projections


def _check_has_no_effect(files: ModelFiles, stored: StoredFormat, name: str) -> None:
    if name.endswith(".bias") and files.tensor(name).any():
        files.refuse_tensor(name, "is not zero, but the config implies no bias")
    if name.endswith(".g_idx"):
        groups = files.tensor(name).long()
        if not groups.equal(torch.arange(len(groups)) // (stored.group_size or len(groups))):
            files.refuse_tensor(name, "permutes the inputs among the groups (act-order), which is not supported")
