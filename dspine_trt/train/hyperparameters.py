"""A run's hyperparameters: the user's options, completed with defaults that suit the target and the device."""

import math
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from dspine_runtime.checkpoints.checksums import checksum
from dspine_runtime.checkpoints.drafters.block import BlockCheckpoint
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.config.decoder import Shapes
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.core.limits import CPU_NUM_TOKENS, DEFAULT_NUM_TOKENS, PAGE_SIZE
from dspine_runtime.models.drafters.registry import read_block_config
from dspine_runtime.startup.kv_sizing import host_memory
from dspine_runtime.utils.device import cpu_multiplies_bfloat16
from dspine_runtime.utils.errors import check_integer
from dspine_runtime.utils.json_config import Settings

from .architecture import Architecture
from .data.batches import BatchShape
from .data.corpus import MIN_PROMPTS
from .data.generator import GenerationSettings
from .options import METHODS, TrainOptions

_DEFAULT_EPOCHS = 3
_MAX_EPOCHS = 12  # With a time limit, this only keeps the drafter from memorising a small corpus.
_MIN_STEPS = 100
# Compiling takes minutes, which a run with fewer steps or less time than this would not earn back.
_MIN_STEPS_TO_COMPILE = 1000
_MIN_SECONDS_TO_COMPILE = 540
_MAX_ANCHORS_PER_GPU_STEP = 4096
_TOKENS_PER_CONVERSATION = 256  # The target processes about this many tokens to generate a short conversation.
# The deadline is checked between forward passes, so data generation must have time for at least this many of them.
_MIN_PREFILL_PASSES = 16
_BYTES_PER_PARAMETER = 20  # This covers the float32 weight, gradient and momentum, and the copies that a step makes.


@dataclass(frozen=True)
class Hyperparameters:
    """Resolves every choice that the options leave open. A drafter in `checkpoints` is the one given as `--init`."""

    options: TrainOptions
    checkpoints: Checkpoints
    device: torch.device

    def check(self) -> None:
        """Refuse now the options that would otherwise fail only after the corpus has been generated."""
        options = self.options
        initial = self.initial_drafter
        if self.checkpoints.draft:
            found = _method_of(initial.config) if initial else "a language model"
            if found not in METHODS:
                raise ValueError(f"init must be a drafter of one of the methods {', '.join(METHODS)}, not {found}")
            if options.method not in (None, found):
                raise ValueError(f"method is {options.method}, but init is a drafter of method {found}")
        if initial and initial.config.reduced_vocabulary:
            raise ValueError(
                "init must be a drafter with the target's whole vocabulary, not a smaller draft_vocab_size"
            )
        is_deepspec_format = initial.config.shifted if initial else options.method == "dspark"
        if options.block == 2 and is_deepspec_format:
            raise ValueError("block must be at least 3 in DeepSpec's format")
        if options.compile and not shutil.which("g++"):
            raise ValueError("compile needs g++, which is not on the PATH")
        if (options.max_tokens or 0) >= self.max_seq_len:
            raise ValueError(f"max_tokens ({options.max_tokens}) must be less than max_seq_len ({self.max_seq_len})")
        self._check_memory()

    @property
    def initial_drafter(self) -> BlockCheckpoint | None:
        """The drafter that `--init` names, or None when training starts from scratch."""
        draft = self.checkpoints.draft
        return draft if isinstance(draft, BlockCheckpoint) else None

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """The precision of every GEMM, in the target, the drafter and the optimiser."""
        return torch.bfloat16 if self.on_gpu or cpu_multiplies_bfloat16() else torch.float32

    @property
    def max_seq_len(self) -> int:
        max_positions = self.checkpoints.target.config.max_positions
        if self.options.max_seq_len is None:
            return min(4096 if self.on_gpu else 1024, max_positions)
        return check_integer("max_seq_len", self.options.max_seq_len, 2, max_positions)

    @property
    def generation_settings(self) -> GenerationSettings:
        options = self.options
        max_tokens = options.max_tokens or (2048 if self.on_gpu else 192)
        return GenerationSettings(max_tokens, options.temperature, options.thinking, options.seed)

    def config_values(self, mask_token: int) -> dict[str, Any]:
        """Return the contents of the drafter's `config.json`."""
        options = self.options
        initial = self.initial_drafter
        if initial:
            dropped = ("auto_map", "dspine_config")
            values = {key: value for key, value in initial.files.config.values.items() if key not in dropped}
            block_size = initial.config.block
            if options.block:  # DeepSpec's format counts the drafts, and the others count the anchor too.
                block_size = options.block - 1 if initial.config.shifted else options.block
            return values | {"block_size": block_size, "dtype": "bfloat16"}
        target = self.checkpoints.target
        default = Architecture.suiting(target.config, self.on_gpu)
        architecture = replace(default, layers=options.layers or default.layers, block=options.block or default.block)
        return architecture.config(options.method or "dspine", target, mask_token)

    @cached_property
    def provisional_config(self) -> BlockConfig:
        """The drafter's config with a placeholder mask token, since the real one is chosen from the corpus."""
        return read_block_config(Settings(self.config_values(mask_token=0), ""))

    @property
    def corpus_tokens(self) -> float:
        """The answer tokens to generate. Without `--tokens` or `--time`, a larger drafter gets a larger corpus."""
        if self.options.tokens:
            return self.options.tokens
        if self.options.seconds:
            return math.inf
        num_parameters = _count_parameters(self.provisional_config.decoder.tensor_shapes(""))
        tokens = min(num_parameters, 20_000_000) if self.on_gpu else min(num_parameters // 4, 2_000_000)
        if self.options.init:
            tokens //= 4
        return max(tokens, 50_000)

    def engine_sizes(self, tokens_wanted: float, tokens_affordable: float) -> dict[str, int]:
        """Size the engine that is to generate `tokens_wanted`, when it has time to process `tokens_affordable`.

        Answers that are still running are truncated when the corpus is full or the time is up, so the batch is kept
        small beside both limits.
        """
        limit_by_time = math.inf if self.on_gpu else 16 + (self.options.seconds or math.inf) / 8
        limit_by_tokens = tokens_wanted / self.generation_settings.max_tokens / 4
        limit_by_speed = max(tokens_affordable / _TOKENS_PER_CONVERSATION, MIN_PROMPTS)
        batch_size = max(min(256, limit_by_time, limit_by_tokens), 8)
        batch_size = int(min(batch_size, limit_by_speed))
        gdn = self.checkpoints.target.config.decoder.gdn
        if gdn:  # Each request of a hybrid target has a recurrent state, and together they get 1/16 of the memory.
            batch_size = max(min(batch_size, self._device_memory // 16 // gdn.state_bytes), 1)
        usual_prefill = DEFAULT_NUM_TOKENS if self.on_gpu else CPU_NUM_TOKENS
        max_num_tokens = int(min(usual_prefill, max(tokens_affordable / _MIN_PREFILL_PASSES, PAGE_SIZE)))
        return {"max_batch_size": batch_size, "max_seq_len": self.max_seq_len, "max_num_tokens": max_num_tokens}

    def batching(self, corpus_tokens: int, world_size: int) -> tuple[BatchShape, int]:
        """Return the shape of a batch, and the number of batches that each rank accumulates in a step.

        Larger steps amortise the optimiser's cost, but a small corpus needs many steps, so they grow with the corpus.
        """
        max_conversations = _MAX_ANCHORS_PER_GPU_STEP // self._anchors_per_conversation if self.on_gpu else 16
        conversations_per_step = min(max(math.isqrt(corpus_tokens) // 64, 6), max_conversations)
        fit_in_memory = max(self._device_memory // 3 // self._activation_bytes, 1)
        batch_size = min(conversations_per_step, fit_in_memory)
        accumulation_steps = max(conversations_per_step // (batch_size * world_size), 1)
        return BatchShape(batch_size, self._anchors_per_conversation, self._sampled_vocab_size), accumulation_steps

    @property
    def learning_rate(self) -> float:
        """The peak learning rate. The default is lower for a wider drafter, and for one that is being fine-tuned."""
        if self.options.learning_rate:
            return self.options.learning_rate
        from_scratch = min(3.5 / self.provisional_config.decoder.hidden, 1e-2)
        return 0.3 * from_scratch if self.options.init else from_scratch

    def max_steps(self, steps_per_epoch: float) -> int:
        epochs = _MAX_EPOCHS if self.options.seconds else _DEFAULT_EPOCHS
        return self.options.steps or max(round(epochs * steps_per_epoch), _MIN_STEPS)

    def should_compile(self, num_steps: int, seconds_left: float) -> bool:
        if self.options.compile is not None:
            return self.options.compile
        is_long_run = num_steps >= _MIN_STEPS_TO_COMPILE and seconds_left >= _MIN_SECONDS_TO_COMPILE
        return is_long_run and bool(shutil.which("g++"))

    def run_settings(self) -> dict[str, Any]:
        """Return the training settings that `run.json` records, against which a resumed run is checked."""
        options = self.options
        initial = self.initial_drafter
        return {
            "tokens": options.tokens,
            "steps": options.steps,
            "layers": options.layers,
            "block": options.block,
            "injection": options.injection,
            "learning_rate": options.learning_rate,
            "seed": options.seed,
            "time": options.seconds,
            "corpus": bool(options.corpus),
            "method": None if initial or options.method == "dspine" else options.method,
            "init": initial.files.fingerprint() if initial else None,
        }

    def corpus_settings(self, user_data_digest: str | None) -> dict[str, Any]:
        """Return the settings that `corpus.json` records. Runs can share a corpus only if these are equal."""
        options = self.options
        template = self.checkpoints.target.chat_template
        return {
            "own_share": options.own_share,
            "max_tokens": options.max_tokens,
            "max_seq_len": options.max_seq_len,
            "temperature": options.temperature,
            "thinking": options.thinking,
            "target": self.checkpoints.target.files.fingerprint(),
            "chat_template": checksum(template) if template else None,
            "prompts and conversations": user_data_digest,
        }

    def _check_memory(self) -> None:
        target_bytes = _count_parameters(self.checkpoints.target.config.tensor_shapes()) * self.dtype.itemsize
        drafter_bytes = _count_parameters(self.provisional_config.tensor_shapes()) * _BYTES_PER_PARAMETER
        needed = target_bytes + drafter_bytes + self._activation_bytes
        if needed > self._device_memory:
            sizes = f"about {needed / 1e9:.0f} GB, and {self.device} has {self._device_memory / 1e9:.0f}"
            raise ValueError(f"training would need {sizes}; lower layers, block or max_seq_len")

    @property
    def _anchors_per_conversation(self) -> int:
        return 128 if self.on_gpu else 64

    @property
    def _sampled_vocab_size(self) -> int:
        """The size of the sampled softmax. The whole vocabulary would cost more than the drafter itself."""
        return 16384 if self.on_gpu else 2560

    @property
    def _device_memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory if self.on_gpu else host_memory()

    @property
    def _activation_bytes(self) -> int:
        """An estimate of the activations that one conversation of the maximum length keeps for the backward pass."""
        config = self.provisional_config
        decoder = config.decoder
        per_layer = 8 * decoder.heads * self.max_seq_len + 16 * decoder.intermediate
        per_draft_token = decoder.layers * per_layer + 32 * self._sampled_vocab_size
        return per_draft_token * self._anchors_per_conversation * config.block


def _count_parameters(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def _method_of(config: BlockConfig) -> str:
    """Return a drafter's `--method`. DeepSpec stores a DFlash drafter as a DSpark drafter with no Markov head."""
    if config.family == "DSpark" and not config.table_widths:
        return "dflash"
    return config.family.lower()
