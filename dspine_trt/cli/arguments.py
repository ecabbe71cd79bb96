"""The commands' options, in groups. Each has the name of the Python argument that it sets, and is validated there."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import Any, get_args

from dspine_runtime.loader.engine_args import EngineArgs
from dspine_runtime.sampling_params import PrefixVerification
from dspine_trt.serve.options import DraftServerOptions, HttpOptions, ServiceOptions

Options = dict[str, tuple[Callable[[str], Any], str]]
"""Maps each option's name to the type of its value and its help."""


def _engine_options(*names: str) -> Options:
    """Return the named fields of `EngineArgs` as options of a command."""
    return {
        option.name: (_flag_type(option.type), option.metadata["help"])
        for option in fields(EngineArgs)
        if option.name in names
    }


def _flag_type(annotation: Any) -> type:
    """Return the type that a flag is parsed as, such as `int` for a field annotated `int | None`."""
    members = get_args(annotation) or (annotation,)
    return next((kind for kind in (bool, int, float) if kind in members), str)


MODEL = _engine_options(*EngineArgs.names("checkpoints"))
TARGET_FILES = _engine_options("revision", "adapter", "chat_template")
ENGINE = _engine_options(*EngineArgs.names("target", "drafting", "limits"))
_NOT_FOR_BENCH = (  # The benchmark chooses these itself, and has no remote drafter.
    "speculation",
    "max_batch_size",
    "max_seq_len",
    "prefix_cache_tokens",
    "remote_draft",
    "remote_draft_mode",
)
BENCH_ENGINE = {name: ENGINE[name] for name in ENGINE if name not in _NOT_FOR_BENCH}
SAMPLER: Options = {
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "sample among this many tokens"),
    "top_p": (float, "sample among the likeliest tokens that hold this probability"),
    "min_p": (float, "drop tokens less likely than this times the likeliest"),
    "seed": (int, "make sampling repeatable"),
}
SAMPLING: Options = {
    "max_tokens": (int, "stop after this many tokens"),
    "min_tokens": (int, "do not stop before this many tokens"),
    **SAMPLER,
    "repetition_penalty": (float, "above 1, discourages tokens in the prompt or the output"),
    "presence_penalty": (float, "taken off the logit of each token that is in the output"),
    "frequency_penalty": (float, "taken off a token's logit once for each time that it is in the output"),
}
BUILD: Options = {
    "backend": (str, "tensorrt, torch-tensorrt or torch (default: tensorrt if it is installed, or else torch)"),
    **_engine_options("dtype", "draft_precision", "quantization"),
    "arch": (
        str,
        "with TensorRT-RTX, the GPU to build for, such as sm_89 (default: this one, or any if there is none)",
    ),
    **_engine_options("max_batch_size", "max_seq_len", "max_num_tokens"),
}

SERVICE: Options = {
    "max_queue": (int, f"samples that may wait beyond a full batch (default: {ServiceOptions.max_queue})"),
    "max_body_bytes": (int, f"the largest request body (default: {ServiceOptions.max_body_bytes})"),
    "max_tokens": (int, "the output length of a request that gives none"),
    "thinking": (bool, "the template's enable_thinking, for a request that does not say"),
    "timeout": (float, "the seconds allowed to a request that gives none"),
    "stall_seconds": (float, f"report ill health if a step takes this long (default: {ServiceOptions.stall_seconds})"),
    "share_prefix_cache": (
        bool,
        "let callers hit each other's cached prompts, which they can then detect (default: off)",
    ),
}
OPENAI: Options = {
    "read_seconds": (
        float,
        f"the time allowed to send a request's headers, and again its body (default: {HttpOptions.read_seconds})",
    ),
    "served_model_name": (str, "the model's name in the API (default: the hub id, or the folder's name)"),
}
DRAFT_SERVER: Options = {
    "lend_priority": (
        int,
        f"the most steps in a row that run only draft requests (default: {DraftServerOptions.lend_priority})",
    ),
    "lend_context": (int, "read only this many tokens of a request, from its start and its end (default: what fits)"),
}
TRITON: Options = {
    "grpc_port": (int, "the port for gRPC (default: --port plus 1)"),
    "metrics_port": (int, "the port for metrics (default: --port plus 2)"),
    "instances": (int, "copies of the model on each GPU, or on the CPU (default: 1)"),
}
TRAIN_DATA: Options = {
    "own_share": (float, "the part of the corpus that comes from your files, while they last (default: 0.5)"),
    "corpus": (str, "a folder in which to keep the corpus, for other runs to use too"),
    "max_tokens": (int, "the longest answer that the target generates (default: 192 on a CPU, 2048 on a GPU)"),
    "max_seq_len": (int, "tokens in a conversation (default: 1024 on a CPU, 4096 on a GPU)"),
    "temperature": (float, "the temperature of the target's answers (default: 0)"),
    "thinking": (bool, "the template's enable_thinking (default: both ways)"),
}
TRAIN_BUDGET: Options = {
    "time": (str, "fit the corpus and the training into this long, such as 90s, 30m or 1h30m"),
    "tokens": (int, "answer tokens in the corpus (default: by the time, or else by the drafter's size)"),
    "steps": (int, "training steps (default: by the time, or else by the corpus)"),
}
TRAIN_DRAFTER: Options = {
    "method": (str, "dspine, dspark or dflash (default: dspine, or that of --init)"),
    "init": (str, "a drafter to adapt, as a folder or a hub id"),
    "layers": (int, "the drafter's layers (default: 3, or 5 for a large target on a GPU)"),
    "block": (int, "the anchor and the drafts of a block (default: 12, or 16 for a large target on a GPU)"),
    "injection": (bool, "train DSpine's injections and the refinement (default: on)"),
    "learning_rate": (float, "the peak learning rate (default: by the drafter's size)"),
    "seed": (int, "the random seed (default: 0)"),
    "device": ENGINE["device"],
    "compile": (bool, "compile the training step (default: on for a long run, if there is a compiler)"),
}


def given(arguments: argparse.Namespace, *groups: Options) -> dict[str, Any]:
    """Return the options of `groups` that the user set."""
    values = {name: getattr(arguments, name, None) for group in groups for name in group}
    return {name: value for name, value in values.items() if value is not None}


def without_drafting(options: dict[str, Any]) -> dict[str, Any]:
    """Return options of `LLM` that decode plainly, and are otherwise the same."""
    drafting = EngineArgs.names("drafting")
    return {name: value for name, value in options.items() if name not in drafting} | {"speculation": "off"}


def single_user(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `LLM` for a command with one user. A batch size of 1 makes the engine start sooner."""
    options = given(arguments, MODEL, ENGINE)
    num_samples = getattr(arguments, "n", None) or 1
    if num_samples <= 1:
        options.setdefault("max_batch_size", 1)
    return options


def sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `SamplingParams`."""
    thresholds = arguments.prefix_verification
    prefix_verification = PrefixVerification(full=thresholds[0], prefix=thresholds[1]) if thresholds else None
    return given(arguments, SAMPLING) | {
        "stop": arguments.stop,
        "ignore_eos": arguments.ignore_eos,
        "prefix_verification": prefix_verification,
    }


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
