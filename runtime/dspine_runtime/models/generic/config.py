"""The description of a model that runs through Transformers' own modules."""

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dspine_runtime.config.decoder import DecoderConfig
from dspine_runtime.config.defaults import from_transformers
from dspine_runtime.config.rope import Rope
from dspine_runtime.utils.json_config import Settings

log = logging.getLogger(__name__)

_FORMAT = 1  # Descriptions are cached on disk. Raise this whenever `describe` changes its results or its refusals.


class TensorLayout(NamedTuple):
    """One way in which a family's checkpoints name their tensors."""

    embedding: str
    head: str
    shapes: dict[str, tuple[int, ...]]  # It leaves out the embedding and the head.


@dataclass(frozen=True, kw_only=True)
class GenericConfig(DecoderConfig):
    """Its `kv_heads` and `head_dim` describe a KV slot with room for any layer. `eps` and `rope` are not used."""

    settings: dict[str, Any]  # The contents of `config.json`.
    tied: bool
    max_positions: int
    layers_path: str  # The name of the module that lists the decoder layers.
    layouts: tuple[TensorLayout, ...] = field(repr=False)
    ignored_tensors: tuple[str, ...] = field(repr=False)  # Patterns for stored tensors that the model does not use.
    variant_operators: dict[str, list[str]] = field(repr=False)
    """By the name of the module that calls them, the PyTorch operators whose bits may depend on the batch."""

    @classmethod
    def read(cls, config: Settings) -> "GenericConfig":
        def compute() -> dict[str, Any]:
            from .description import describe

            return describe(config)

        found = dict(from_transformers((_FORMAT, config.values), compute))
        if reason := found.pop("shortened_by"):
            log.warning("contexts are limited to %d tokens, since %s", found["max_positions"], reason)
        found["windows"] = tuple(found["windows"])
        found["ignored_tensors"] = tuple(found["ignored_tensors"])
        found["layouts"] = tuple(
            TensorLayout(embedding, head, {name: tuple(shape) for name, shape in shapes.items()})
            for embedding, head, shapes in found["layouts"]
        )
        return cls(**found, settings=config.values, eps=0.0, rope=Rope(()))

    def tensor_shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """The names are the family's own, whatever the `prefix`."""
        return dict(self.layouts[0].shapes)
