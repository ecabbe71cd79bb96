"""The engine's options, declared once. `LLM`, the commands and the Triton model all take theirs from `EngineArgs`.

`dspine --help` imports this module, so it must not import PyTorch. `resolve.py` checks the values.
"""

import os
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from dspine_runtime.core.limits import CPU_NUM_TOKENS, DEFAULT_BATCH_SIZE, DEFAULT_NUM_TOKENS, GPU_BATCH_SIZE

if TYPE_CHECKING:
    import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Source = str | os.PathLike[str]
Group = Literal["checkpoints", "target", "drafting", "limits"]

PATH_OPTIONS = ("model", "draft", "adapter", "chat_template")
"""The options that may name a folder or a file."""


def _about(group: Group, help: str) -> dict[str, str]:
    return {"group": group, "help": help}


@dataclass(frozen=True)
class EngineArgs:
    """The options of an engine as the user gives them, each with its type, its default and its help.

    A field added here becomes a keyword of `LLM`, a flag of the commands and a parameter of the Triton model.
    """

    model: Source | None = field(
        default=None,
        metadata=_about(
            "checkpoints", f"a bundle, or a model or LoRA adapter as a folder or a hub id (default: {DEFAULT_MODEL})"
        ),
    )
    draft: Source | None = field(
        default=None,
        metadata=_about(
            "checkpoints",
            "a drafter or a small model, as a folder or a hub id (default: the bundle's, or the packaged one)",
        ),
    )
    _: KW_ONLY
    revision: str | None = field(
        default=None,
        metadata=_about("checkpoints", "a branch, tag or commit of the model's hub id (default: main)"),
    )
    adapter: Source | None = field(
        default=None,
        metadata=_about("checkpoints", "a PEFT LoRA adapter to merge into the model, as a folder or a hub id"),
    )
    chat_template: Source | None = field(
        default=None,
        metadata=_about("checkpoints", "a file with a Jinja chat template, to use in place of the model's"),
    )
    device: "str | torch.device" = field(
        default="auto",
        metadata=_about("target", "cpu, cuda or cuda:N (default: a GPU if there is one)"),
    )
    dtype: "str | torch.dtype" = field(
        default="auto",
        metadata=_about("target", "bfloat16 or float32 (default: bfloat16 on a GPU, float32 on a CPU)"),
    )
    quantization: str | None = field(
        default=None,
        metadata=_about("target", "fp8, int8 or int4 quantises the target's weights, which changes its output"),
    )
    batch_invariant: bool | None = field(
        default=None,
        metadata=_about("target", "give a token the same bits in any batch or tree (default: on)"),
    )
    speculation: str = field(
        default="auto",
        metadata=_about("drafting", "auto, off, chain or tree (default: auto)"),
    )
    backend: str = field(
        default="auto",
        metadata=_about("drafting", "what runs the drafter: auto, tensorrt, torch-tensorrt or torch (default: auto)"),
    )
    max_draft_tokens: int | None = field(
        default=None,
        metadata=_about("drafting", "the most draft tokens that one request verifies in a round"),
    )
    draft_precision: str = field(
        default="auto",
        metadata=_about("drafting", "int8 or full; the output is the same (default: int8, or full for float32 chains)"),
    )
    copy_drafts: bool | None = field(
        default=None,
        metadata=_about("drafting", "add n-gram drafts from the prompt and the output to trees (default: on)"),
    )
    calibrate: bool | None = field(
        default=None,
        metadata=_about("drafting", "learn each draft's probability of acceptance while serving (default: on)"),
    )
    remote_draft: str | None = field(
        default=None,
        metadata=_about("drafting", "HOST:PORT or the URL of a draft server; DSPINE_DRAFT_KEY holds its API key"),
    )
    remote_draft_mode: str = field(
        default="auto",
        metadata=_about("drafting", "ordinary waits for drafts; parallel drafts during verification (default: auto)"),
    )
    max_batch_size: int | None = field(
        default=None,
        metadata=_about(
            "limits",
            f"the most requests that run together (default: {DEFAULT_BATCH_SIZE}; up to {GPU_BATCH_SIZE} on a GPU)",
        ),
    )
    max_seq_len: int | None = field(
        default=None,
        metadata=_about("limits", "the most tokens in a prompt and its output (default: the model's limit)"),
    )
    max_num_tokens: int | None = field(
        default=None,
        metadata=_about(
            "limits", f"the most tokens in a prefill chunk (default: {DEFAULT_NUM_TOKENS}; {CPU_NUM_TOKENS} on a CPU)"
        ),
    )
    kv_cache_tokens: int | None = field(
        default=None,
        metadata=_about("limits", "the size of the KV cache, in tokens (default: what fits)"),
    )
    prefix_cache_tokens: int | None = field(
        default=None,
        metadata=_about("limits", "the most tokens that the prefix cache keeps; 0 turns it off (default: what fits)"),
    )

    @classmethod
    def names(cls, *groups: Group) -> list[str]:
        """Return the names of the options in `groups`, or of all the options if no group is given."""
        return [option.name for option in fields(cls) if not groups or option.metadata["group"] in groups]

    def values(self, *groups: Group) -> dict[str, Any]:
        """Return the values of the options in `groups`, by name."""
        return {name: getattr(self, name) for name in self.names(*groups)}
