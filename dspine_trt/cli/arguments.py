"""The command lines. An option has the name of the Python argument that it sets, and is validated there."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

from dspine_runtime.limits import CPU_NUM_TOKENS, DEFAULT_BATCH_SIZE, DEFAULT_NUM_TOKENS
from dspine_runtime.params import PrefixVerification

from ..defaults import TARGET
from ..serve.options import LendingOptions, ServiceOptions
from ..shapes import SHAPES

Options = dict[str, tuple[Callable[[str], Any], str]]

_PRECISION: Options = {
    "dtype": (str, "bfloat16 or float32 (default: bfloat16 on a GPU, float32 on a CPU)"),
    "draft_precision": (str, "int8 or full; the output is the same (default: int8, but full for float32 chains)"),
    "quantization": (str, "fp8 narrows the target's weights, which changes its output"),
}
LIMITS: Options = {
    "max_batch_size": (int, f"requests that run together (default: {DEFAULT_BATCH_SIZE})"),
    "max_seq_len": (int, "tokens in a prompt and its output (default: the model's limit)"),
    "max_num_tokens": (
        int,
        f"prompt tokens in one prefill pass (default: {DEFAULT_NUM_TOKENS}; {CPU_NUM_TOKENS} on a CPU)",
    ),
}
MODEL: Options = {
    "model": (str, f"a bundle, a folder or a hub id (default: {TARGET})"),
    "draft": (str, "a drafter or a small model, as a folder or a hub id (default: the bundle's, or the packaged one)"),
}
ENGINE: Options = {
    "device": (str, "cpu, cuda or cuda:N (default: a GPU if there is one)"),
    **_PRECISION,
    "backend": (str, "auto, tensorrt, torch-tensorrt or torch (default: auto)"),
    "speculation": (str, "auto, off, chain or tree (default: auto)"),
    "max_draft_tokens": (int, "the most drafts that a request verifies in a round"),
    "copy_drafts": (bool, "add spans from the prompt and the output to trees (default: on)"),
    "calibrate": (bool, "learn which drafts get accepted (default: on)"),
    **LIMITS,
    "kv_cache_tokens": (int, "tokens that the cache holds (default: what fits)"),
    "prefix_cache_tokens": (int, "tokens kept for later prompts that begin alike; 0 is off (default: what fits)"),
    "remote_draft": (str, "HOST:PORT or the URL of a server that lends its model; DSPINE_DRAFT_KEY holds its API key"),
    "remote_draft_mode": (
        str,
        "ordinary waits for drafts, and parallel has them written during a round (default: auto)",
    ),
}
_REMOTE = "remote_draft", "remote_draft_mode"
_SET_BY_BENCH = *_REMOTE, "speculation", "max_batch_size", "max_seq_len", "prefix_cache_tokens"
BENCH_ENGINE = {name: ENGINE[name] for name in ENGINE if name not in _SET_BY_BENCH}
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
    "presence_penalty": (float, "taken off the logit of each token in the output"),
    "frequency_penalty": (float, "the same, for each time that it occurs"),
}
BUILD: Options = {
    "backend": (str, "tensorrt, torch-tensorrt or torch (default: tensorrt if it is installed, or else torch)"),
    **_PRECISION,
    "arch": (
        str,
        "with TensorRT-RTX, the GPU to build for, such as sm_89 (default: this one, or any if there is none)",
    ),
    **LIMITS,
}

SERVICE: Options = {
    "max_queue": (int, f"samples that may wait beyond a full batch (default: {ServiceOptions.max_queue})"),
    "max_body_bytes": (int, f"in a request (default: {ServiceOptions.max_body_bytes})"),
    "max_tokens": (int, "the output length of a request that gives none"),
    "thinking": (bool, "the template's enable_thinking, for a request that does not say"),
    "timeout": (float, "the seconds allowed to a request that gives none"),
    "stall_seconds": (float, f"a round this long is unhealthy (default: {ServiceOptions.stall_seconds})"),
}
OPENAI: Options = {
    "api_key": (str, "require this bearer token; DSPINE_API_KEY sets it without showing it to other users"),
    "served_model_name": (str, "(default: the hub id, or the folder's name)"),
}
LENDING: Options = {
    "lend_priority": (int, f"steps that drafts have to themselves at a time (default: {LendingOptions.lend_priority})"),
    "lend_context": (int, "read only this many tokens of a request, from its start and its end (default: what fits)"),
}
TRITON: Options = {
    "grpc_port": (int, "(default: the port after --port)"),
    "metrics_port": (int, "(default: the one after that)"),
    "instances": (int, "copies of the model on each GPU, or on the CPU (default: 1)"),
}
TRAIN_DATA: Options = {
    "own_share": (float, "the part of the corpus that comes from your files, while they last (default: 0.5)"),
    "corpus": (str, "a folder in which to keep the corpus, for other runs to use too"),
    "max_tokens": (int, "in each answer that the target writes (default: 192 on a CPU, 2048 on a GPU)"),
    "max_seq_len": (int, "tokens in a conversation (default: 1024 on a CPU, 4096 on a GPU)"),
    "temperature": (float, "of the target's answers (default: 0)"),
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
    "layers": (int, "(default: 3, or 5 for a large target on a GPU)"),
    "block": (int, "the anchor and the drafts of a block (default: 12, or 16 for a large target on a GPU)"),
    "injection": (bool, "train DSpine's injections and the refinement (default: on)"),
    "learning_rate": (float, "its peak (default: by the drafter's size)"),
    "seed": (int, "(default: 0)"),
    "device": ENGINE["device"],
    "compile": (bool, "compile the training step (default: on for a long run, if there is a compiler)"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def given(arguments: argparse.Namespace, *groups: Options) -> dict[str, Any]:
    """The options of `groups` that the user set."""
    return {name: value for group in groups for name in group if (value := getattr(arguments, name, None)) is not None}


def without_drafting(options: dict[str, Any]) -> dict[str, Any]:
    drafting = *_REMOTE, "backend", "max_draft_tokens", "draft_precision", "copy_drafts", "calibrate"
    return {name: value for name, value in options.items() if name not in drafting} | {"speculation": "off"}


def single_user(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of `LLM`. For one answer at a time, it need not prepare for larger batches, and so starts sooner."""
    options = given(arguments, MODEL, ENGINE)
    return options if (getattr(arguments, "n", None) or 1) > 1 else {"max_batch_size": 1} | options


def sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    scores = arguments.prefix_verification
    rule = PrefixVerification(full=scores[0], prefix=scores[1]) if scores else None
    return given(arguments, SAMPLING) | {
        "stop": arguments.stop,
        "ignore_eos": arguments.ignore_eos,
        "prefix_verification": rule,
    }


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def dspine_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dspine", description="Faster answers from an LLM, and the same ones.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    generate = command("generate", "answer one prompt, greedily unless told otherwise")
    generate.add_argument("prompt", help="a user's message; - reads it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    generate.add_argument("--n", type=int, help="samples to draw")
    generate.add_argument("--logprobs", type=int, help="with --json, give logprobs and this many alternatives")
    chat = command("chat", "hold a conversation, with the model's recommended sampling")
    for talker in (generate, chat):
        talker.add_argument("--system", help="a system message")
        talker.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="the template's enable_thinking")
        talker.add_argument("--show-drafts", action="store_true", help="colour the tokens that were accepted drafts")
        talker.add_argument("--json", action="store_true", help="print each result as one line of JSON")
        _add(talker, "model", MODEL | ENGINE)
        sampling = _add(talker, "sampling", SAMPLING)
        sampling.add_argument("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
        sampling.add_argument("--ignore-eos", action="store_true", help="go on past the model's end token")
        sampling.add_argument(
            "--prefix-verification",
            nargs=2,
            type=float,
            metavar=("FULL", "PREFIX"),
            help="keep what the target scores this highly of a small --draft model's answer, which changes the output",
        )

    verify = command("verify", "check a bundle's files, its engines, its output and its acceptance length")
    verify.add_argument("bundle", nargs="?", help="a folder that dspine-build wrote; or give --model and --draft")
    bench = command("bench", "time plain decoding, each kind of speculation and Transformers, side by side")
    for checker in (verify, bench):
        checker.add_argument(
            "--prompts", metavar="FILE", help="a prompt on each line, or JSON Lines (default: built in)"
        )
        checker.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
        checker.add_argument("--max-tokens", type=int, default=128, metavar="N", help="for each prompt (default: 128)")
    _add(verify, "model", MODEL | ENGINE)
    bench.add_argument("--shapes", choices=SHAPES, help="time a published pair's shapes on random weights")
    bench.add_argument("--modes", type=_words, metavar="A,B", help="of off, chain, tree and auto (default: all)")
    bench.add_argument("--peers", type=_words, metavar="A,B", help="of generate, lookup and static; or none")
    bench.add_argument("--concurrency", type=_numbers, default=[1], metavar="N,N", help="requests at once (default: 1)")
    bench.add_argument("--context", type=_numbers, metavar="N,N", help="pad the prompts to about these lengths")
    bench.add_argument("--thinking", action=argparse.BooleanOptionalAction, default=False, help="(default: off)")
    bench.add_argument(
        "--prefix-thresholds",
        type=_scores,
        metavar="X,X",
        help="instead, weigh prefix verification's speed and agreement",
    )
    bench.add_argument("--output", metavar="DIR", help="write bench.txt, bench.json and bench.png here")
    _add(bench, "model", MODEL | BENCH_ENGINE)
    _add(bench, "sampling", SAMPLER)
    bench.set_defaults(seed=0)

    serve = command("serve", "serve the OpenAI API, or Triton Inference Server's")
    serve.add_argument("--triton", action="store_true", help="start tritonserver instead")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, default=8000, metavar="N", help="for HTTP (default: 8000)")
    serve.add_argument("--drain-seconds", type=int, default=30, metavar="N", help="allowed after SIGTERM (default: 30)")
    for title, options in {"model": MODEL | ENGINE, "requests": SERVICE, "OpenAI": OPENAI, "Triton": TRITON}.items():
        _add(serve, title, options)
    _add(serve, "lending", LENDING).add_argument("--lend", action="store_true", help="also draft for other servers")

    train = command("train", "make a drafter for a model; run it again to resume")
    train.add_argument("--target", default=TARGET, help=f"the model's folder or hub id (default: {TARGET})")
    train.add_argument("--output", metavar="DIR", required=True, help="the drafter's folder")
    data = _add(train, "data (none is needed)", TRAIN_DATA)
    for flag, summary in (
        ("--prompts", "prompts for the target to answer: one on each line, or JSON"),
        ("--conversations", "whole conversations: OpenAI messages or ShareGPT"),
    ):
        data.add_argument(flag, metavar="FILE", nargs="+", action="extend", default=[], help=summary)
    _add(train, "budget", TRAIN_BUDGET)
    _add(train, "drafter", TRAIN_DRAFTER)

    doctor = command("doctor", "say what is installed, which backend will run, and how to get what is missing")
    _add(doctor, "model", MODEL)
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dspine-build", description="Compile a drafter, and bundle it with its target.")
    parser.add_argument("--target", help=f"the model's folder or hub id (default: {TARGET})")
    parser.add_argument("--draft", help="the drafter's folder or hub id (default: the packaged one)")
    parser.add_argument("--output", metavar="DIR", help="the bundle to write (default: the target's name + .dspine)")
    parser.add_argument("--rebuild", metavar="BUNDLE", help="build a bundle's engines again, from its own models")
    parser.add_argument("--triton-repository", metavar="DIR", help="also write a Triton model repository")
    parser.add_argument("--bundle", help="write the repository for this bundle, and build nothing")
    _add(parser, "engines", BUILD)
    return parser


def _add(parser: argparse.ArgumentParser, title: str, options: Options) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(title)
    for name, (kind, summary) in options.items():
        flag, placeholder = "--" + name.replace("_", "-"), "N" if kind is int else "X" if kind is float else None
        if kind is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        else:
            group.add_argument(flag, type=kind, metavar=placeholder, help=summary)
    return group


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def _numbers(text: str) -> list[int]:
    if not (words := _words(text)) or not all(word.isdecimal() and int(word) for word in words):
        raise argparse.ArgumentTypeError(f"expected positive integers, such as 1,8,32, not {text!r}")
    return [int(word) for word in words]


def _scores(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        if scores := [float(word) for word in _words(text)]:
            return scores
    raise argparse.ArgumentTypeError(f"expected numbers, such as 0.5,0.9, not {text!r}")
