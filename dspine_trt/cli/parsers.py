"""The command lines of `dspine` and `dspine-build`."""

import argparse
import contextlib
from typing import Any, NoReturn, TypeAlias

from dspine_trt.defaults import TARGET
from dspine_trt.tools.published_shapes import SHAPES

from .arguments import (
    BENCH_ENGINE,
    BUILD,
    DRAFT_SERVER,
    ENGINE,
    MODEL,
    OPENAI,
    SAMPLER,
    SAMPLING,
    SERVICE,
    TARGET_FILES,
    TRAIN_BUDGET,
    TRAIN_DATA,
    TRAIN_DRAFTER,
    TRITON,
    Options,
)

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def dspine_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dspine", description="Faster answers from an LLM, and the same ones.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    _add_generate_and_chat(commands)
    _add_verify_and_bench(commands)
    _add_serve(commands)
    _add_train(commands)
    doctor = _command(commands, "doctor", "say what is installed, which backend will run, and how to get the rest")
    _add(doctor, "model", MODEL)
    return parser


def _command(commands: Commands, name: str, summary: str) -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")


def _add_generate_and_chat(commands: Commands) -> None:
    generate = _command(commands, "generate", "answer one prompt, greedily unless told otherwise")
    generate.add_argument("prompt", help="a user's message; - reads it from standard input")
    generate.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    generate.add_argument("--n", type=int, help="samples to draw")
    generate.add_argument("--logprobs", type=int, help="with --json, give logprobs and this many alternatives")
    chat = _command(commands, "chat", "hold a conversation, with the model's recommended sampling")
    for command in (generate, chat):
        command.add_argument("--system", help="a system message")
        command.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="the template's enable_thinking")
        command.add_argument("--show-drafts", action="store_true", help="colour the tokens that were accepted drafts")
        command.add_argument("--json", action="store_true", help="print each result as one line of JSON")
        _add(command, "model", MODEL | ENGINE)
        sampling = _add(command, "sampling", SAMPLING)
        sampling.add_argument("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
        sampling.add_argument("--ignore-eos", action="store_true", help="go on past the model's end token")
        sampling.add_argument(
            "--prefix-verification",
            nargs=2,
            type=float,
            metavar=("FULL", "PREFIX"),
            help="keep a small --draft model's answer as far as the target scores it this highly; changes the output",
        )


def _add_verify_and_bench(commands: Commands) -> None:
    verify = _command(commands, "verify", "check a bundle's files, its engines, its output and its acceptance length")
    verify.add_argument("bundle", nargs="?", help="a folder that dspine-build wrote; or give --model and --draft")
    bench = _command(commands, "bench", "time plain decoding, each kind of speculation and Transformers, side by side")
    for command in (verify, bench):
        command.add_argument(
            "--prompts", metavar="FILE", help="a prompt on each line, or JSON Lines (default: built in)"
        )
        command.add_argument("--limit", type=int, metavar="N", help="use only the first N prompts")
        command.add_argument(
            "--max-tokens", type=int, default=128, metavar="N", help="tokens to generate (default: 128)"
        )
    _add(verify, "model", MODEL | ENGINE)
    bench.add_argument("--shapes", choices=SHAPES, help="time a published pair's shapes on random weights")
    bench.add_argument("--modes", type=_items, metavar="A,B", help="any of off, chain, tree and auto (default: all)")
    bench.add_argument("--peers", type=_items, metavar="A,B", help="Transformers' generate, lookup, static; or none")
    bench.add_argument("--concurrency", type=_numbers, default=[1], metavar="N,N", help="requests at once (default: 1)")
    bench.add_argument("--context", type=_numbers, metavar="N,N", help="pad the prompts to about these lengths")
    bench.add_argument(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="the template's enable_thinking (default: off)",
    )
    bench.add_argument(
        "--prefix-thresholds",
        type=_scores,
        metavar="X,X",
        help="instead, measure prefix verification's speed and agreement at these thresholds",
    )
    bench.add_argument("--output", metavar="DIR", help="write bench.txt, bench.json and bench.png here")
    _add(bench, "model", MODEL | BENCH_ENGINE)
    _add(bench, "sampling", SAMPLER)
    bench.set_defaults(seed=0)


def _add_serve(commands: Commands) -> None:
    serve = _command(commands, "serve", "serve the OpenAI API, or Triton Inference Server's")
    serve.add_argument("--triton", action="store_true", help="start tritonserver instead")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, default=8000, metavar="N", help="the port for HTTP (default: 8000)")
    serve.add_argument(
        "--drain-seconds",
        type=int,
        default=30,
        metavar="N",
        help="the time that requests get after SIGTERM (default: 30)",
    )
    _add(serve, "model", MODEL | ENGINE)
    _add(serve, "requests", SERVICE)
    _add(serve, "OpenAI", OPENAI).add_argument(
        "--api-key",
        nargs="+",
        action="extend",
        metavar="KEY",
        help="require one of these bearer tokens; DSPINE_API_KEY, or DSPINE_API_KEYS with commas, keeps them out of ps",
    )
    _add(serve, "Triton", TRITON)
    _add(serve, "draft server", DRAFT_SERVER).add_argument(
        "--lend", action="store_true", help="also serve drafts to other servers"
    )


def _add_train(commands: Commands) -> None:
    train = _command(commands, "train", "make a drafter for a model; run it again to resume")
    train.add_argument("--target", help=f"the model's folder or hub id (default: {TARGET})")
    train.add_argument("--output", metavar="DIR", required=True, help="the drafter's folder")
    _add(train, "target", TARGET_FILES)
    data = _add(train, "data (none is needed)", TRAIN_DATA)
    for flag, summary in (
        ("--prompts", "prompts for the target to answer: one on each line, or JSON"),
        ("--conversations", "whole conversations: OpenAI messages or ShareGPT"),
    ):
        data.add_argument(flag, metavar="FILE", nargs="+", action="extend", default=[], help=summary)
    _add(train, "budget", TRAIN_BUDGET)
    _add(train, "drafter", TRAIN_DRAFTER)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dspine-build", description="Compile a drafter, and bundle it with its target.")
    parser.add_argument("--target", help=f"the model's folder or hub id (default: {TARGET})")
    parser.add_argument("--draft", help="the drafter's folder or hub id (default: the packaged one)")
    parser.add_argument("--output", metavar="DIR", help="the bundle to write (default: the target's name + .dspine)")
    parser.add_argument("--rebuild", metavar="BUNDLE", help="build a bundle's engines again, from its own models")
    parser.add_argument("--triton-repository", metavar="DIR", help="also write a Triton model repository")
    parser.add_argument("--bundle", help="write the repository for this bundle, and build nothing")
    _add(parser, "target", TARGET_FILES)
    _add(parser, "engines", BUILD)
    return parser


def _add(parser: argparse.ArgumentParser, title: str, options: Options) -> argparse._ArgumentGroup:
    """Add a titled group of flags, one for each option. A flag that the user does not give is None."""
    group = parser.add_argument_group(title)
    placeholders: dict[Any, str] = {int: "N", float: "X"}
    for name, (kind, summary) in options.items():
        flag = "--" + name.replace("_", "-")
        if kind is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        else:
            group.add_argument(flag, type=kind, metavar=placeholders.get(kind), help=summary)
    return group


def _items(text: str) -> list[str]:
    """Split a list at commas or spaces, and drop repeats."""
    return list(dict.fromkeys(text.replace(",", " ").split()))


def _numbers(text: str) -> list[int]:
    items = _items(text)
    if not items or not all(item.isdecimal() and int(item) for item in items):
        raise argparse.ArgumentTypeError(f"expected positive integers, such as 1,8,32, not {text!r}")
    return [int(item) for item in items]


def _scores(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        if scores := [float(item) for item in _items(text)]:
            return scores
    raise argparse.ArgumentTypeError(f"expected numbers, such as 0.5,0.9, not {text!r}")
