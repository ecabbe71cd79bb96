"""Every choice that the user left open, made from the target and the device."""

import math
import shutil
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from dspine_runtime.checkpoints.dspine import DSpineConfig
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.checkpoints.settings import Settings
from dspine_runtime.errors import check_integer

from .architecture import Architecture
from .batches import BatchShape
from .options import TrainOptions
from .writing import Style

WRITING_SHARE = 0.35  # Of the time.
_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 3, 12, 100
_COMPILING_SECONDS, _COMPILING_STEPS = 600, 1000  # A shorter run would not earn the time back.


@dataclass(frozen=True)
class Recipe:
    options: TrainOptions
    checkpoints: Checkpoints  # Its drafter, if any, is the one to start from.
    device: torch.device

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.on_gpu or torch.cpu._is_avx512_bf16_supported() else torch.float32

    @property
    def max_seq_len(self) -> int:
        positions, asked = self.checkpoints.target.config.max_positions, self.options.max_seq_len
        if asked is None:
            return min(4096 if self.on_gpu else 1024, positions)
        return check_integer("max_seq_len", asked, 2, positions)

    @property
    def style(self) -> Style:
        options = self.options
        return Style(
            options.max_tokens or (2048 if self.on_gpu else 192), options.temperature, options.thinking, options.seed
        )

    def config_values(self, mask_token: int) -> dict[str, Any]:
        """The drafter's `config.json`."""
        target, start, options = self.checkpoints.target, self.checkpoints.draft, self.options
        if start:
            values = {
                name: value
                for name, value in start.files.config.values.items()
                if name not in ("auto_map", "dspine_config")
            }
            return values | {"block_size": options.block or start.config.block, "dtype": "bfloat16"}
        suited = Architecture.suiting(target.config, self.on_gpu)
        asked = replace(suited, layers=options.layers or suited.layers, block=options.block or suited.block)
        return asked.config(target, mask_token)

    @cached_property
    def outline(self) -> DSpineConfig:
        """The drafter, before the corpus has shown which token can be its mask."""
        return DSpineConfig.read(Settings(self.config_values(0), ""))

    @property
    def tokens(self) -> float:
        """For the corpus. Without a time, a larger drafter gets more."""
        if self.options.tokens or self.options.seconds:
            return self.options.tokens or math.inf
        weights = sum(math.prod(shape) for shape in self.outline.decoder.tensor_shapes("").values())
        return min(max(weights // 4, 50_000) * (4 if self.on_gpu else 1), 200_000_000 if self.on_gpu else 2_000_000)

    def writers(self, tokens: float) -> int:
        """Requests at once. Few answers should be cut short when the corpus is full."""
        most = 256 if self.on_gpu or not self.options.seconds else 16 + self.options.seconds // 8
        return int(max(min(256, most, tokens / self.style.max_tokens / 4), 8))

    def batch_shape(self, tokens: int) -> BatchShape:
        """For one rank. Larger batches spread the optimiser's cost, but a small corpus needs its steps."""
        anchors, vocabulary, most = 64, 2560, 16
        if self.on_gpu:
            anchors, vocabulary, decoder = 128, 16384, self.outline.decoder
            row = decoder.layers * (8 * decoder.heads * self.max_seq_len + 16 * decoder.intermediate) + 32 * vocabulary
            room = torch.cuda.get_device_properties(self.device).total_memory // 3
            most = min(max(room // (row * anchors * self.outline.block), 1), 64)
        return BatchShape(min(max(math.isqrt(tokens) // 64, 6), most), anchors, vocabulary)

    @property
    def learning_rate(self) -> float:
        """Wider matrices take smaller steps, and so does a drafter that is only adapted."""
        fitted = min(3.5 / self.outline.decoder.hidden, 1e-2) * (0.3 if self.options.init else 1)
        return self.options.learning_rate or fitted

    def steps(self, per_epoch: float) -> int:
        """With a time, this only keeps a small corpus from being learned by heart."""
        epochs = _MOST_EPOCHS if self.options.seconds else _EPOCHS
        return self.options.steps or max(round(epochs * per_epoch), _FEWEST_STEPS)

    def compiles(self, steps: int) -> bool:
        long = steps >= _COMPILING_STEPS and (self.options.seconds or math.inf) >= _COMPILING_SECONDS
        return long and bool(shutil.which("g++")) if self.options.compile is None else self.options.compile

    def identity(self, own_digest: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """What must stay the same for a run to resume, and for its corpus to be added to."""
        target, start, asked = self.checkpoints.target, self.checkpoints.draft, asdict(self.options)
        run = {
            name: asked[name] for name in ("tokens", "steps", "layers", "block", "injection", "learning_rate", "seed")
        }
        run |= {
            "time": self.options.seconds,
            "init": start and start.files.fingerprint(),
            "corpus": bool(asked["corpus"]),
        }
        corpus = {name: asked[name] for name in ("own_share", "max_tokens", "temperature", "thinking")}
        return run, corpus | {"target": target.files.fingerprint(), "prompts and conversations": own_digest}
