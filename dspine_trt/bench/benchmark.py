"""Runs a benchmark. The contenders take turns batch by batch, so a busy moment on the machine slows them all alike.

A contender is either one of this engine's speculation modes or a peer, which is a way of running Transformers.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from dspine_plugins.accept import MAX_NODES
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.core.limits import PAGE_SIZE
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.loader.load import load_engine, load_target
from dspine_runtime.loader.resolve import ResolvedArgs, resolve_config
from dspine_runtime.sampling_params import SamplingParams
from dspine_runtime.spec_decode.tree_builder import TreeBuilder
from dspine_runtime.text.tokenizer import Tokenizer
from dspine_runtime.utils.device import dtype_name, make_current
from dspine_runtime.utils.measurements import describe_hardware
from dspine_runtime.utils.versions import installed_versions
from dspine_trt.llm import LLM
from dspine_trt.tools.comparison import first_difference

from . import machine, stages, synthetic
from .peers import answer_with_peer, load_peer
from .results import Answer, Report, Result
from .workload import Prompts, waves

Contender = Callable[[Prompts, SamplingParams], list[Answer]]

_TREE_OPTIONS = ("max_draft_tokens", "copy_drafts", "calibrate")
_DRAFT_OPTIONS = (*_TREE_OPTIONS, "draft_precision", "backend")
_WARMUP_TOKENS = 8


@dataclass(frozen=True)
class Benchmark:
    """The description of a benchmark. `run` loads one engine for each mode, and all of them share the target.

    Attributes:
        points: The sweep. Each point is a concurrency and the prompts to run at that concurrency.
        options: Keyword arguments of `LLM`. Each is passed to the modes to which it applies.
    """

    checkpoints: Checkpoints
    tokenizer: Tokenizer
    modes: Sequence[str]
    peers: Sequence[str]
    points: Sequence[tuple[int, Prompts]]
    params: SamplingParams
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def random_weights(self) -> bool:
        return isinstance(self.checkpoints.target.files, synthetic.RandomFiles)

    def run(self, on_batch: Callable[[str], object] = lambda description: None) -> Report:
        """Run the whole sweep. Before each batch, `on_batch` receives a description of its point."""
        args_by_mode = {mode: self._resolve_args(mode) for mode in self.modes}
        args = args_by_mode[self.modes[0]]
        settings = {
            "model": self.checkpoints.target.files.name,
            "hardware": describe_hardware(args.device),
            "dtype": dtype_name(args.dtype),
            "quantization": args.quantization,
        }
        with make_current(args.device), contextlib.ExitStack() as stack:
            report = Report(settings, machine.measure_bandwidth(args.device), self.random_weights)
            engines, llms = self._load_engines(args_by_mode, stack)
            contenders: dict[str, Contender] = {mode: partial(_answer_with_llm, llm) for mode, llm in llms.items()}
            contenders |= self._load_peers(args)
            for concurrency, prompts in self.points:
                batches = waves(prompts, concurrency)
                context = round(sum(map(len, prompts)) / len(prompts))
                results = self._time_contenders(contenders, batches, context, args.device, on_batch)
                for result in results:
                    if result.name in engines:
                        _profile_stages(result, engines[result.name])
                if not self.random_weights:
                    answered_prompts = [prompt for batch in batches for prompt in batch]
                    self._compare_outputs(results, answered_prompts, llms)
                report.results += results
        report.settings["modes"] = {
            mode: vars(mode_args.drafting) | {"backend": llms[mode].setup.backend}
            for mode, mode_args in args_by_mode.items()
        }
        report.settings["sampling"] = {name: value for name, value in vars(self.params).items() if value is not None}
        report.settings["libraries"] = installed_versions()
        return report

    def _resolve_args(self, mode: str) -> ResolvedArgs:
        """Return the engine arguments for `mode`, with a batch and a KV cache just large enough for the sweep."""
        # A mode skips an option only if another mode takes it. Otherwise the engine honours or refuses the option.
        skipped: tuple[str, ...] = ()
        if mode == "off" and len(self.modes) > 1:
            skipped = _DRAFT_OPTIONS
        elif mode == "chain" and {"tree", "auto"} & set(self.modes):
            skipped = _TREE_OPTIONS
        options = {name: value for name, value in self.options.items() if name not in skipped}

        bundle = self.checkpoints.bundle
        max_len = bundle.manifest.limits["max_seq_len"] if bundle else self.checkpoints.target.config.max_positions
        max_tokens = self.params.max_tokens or 0
        batch_shapes = [(concurrency, max(map(len, prompts)) + max_tokens) for concurrency, prompts in self.points]
        longest = max(length for _, length in batch_shapes)
        if longest > max_len:
            raise ValueError(f"a prompt and its max_tokens come to {longest} tokens, and the model holds {max_len}")
        headroom = 2 * MAX_NODES + PAGE_SIZE  # A request may have two rounds in flight, and a partly filled page.
        sizes: dict[str, Any] = {
            "max_batch_size": max(concurrency for concurrency, _ in batch_shapes),
            "max_seq_len": min(longest + MAX_NODES, max_len),
            "kv_cache_tokens": max(concurrency * (length + headroom) for concurrency, length in batch_shapes),
        }
        return resolve_config(self.checkpoints, speculation=mode, prefix_cache_tokens=0, **(sizes | options))

    def _load_engines(
        self, args_by_mode: dict[str, ResolvedArgs], stack: contextlib.ExitStack
    ) -> tuple[dict[str, EngineCore], dict[str, LLM]]:
        target = load_target(self.checkpoints, args_by_mode[self.modes[0]])
        tree_builder = TreeBuilder
        if self.random_weights:
            synthetic.force_choices(target)
            tree_builder = synthetic.ForcedTreeBuilder
        engines = {}
        llms = {}
        for mode, args in args_by_mode.items():
            engines[mode], setup = load_engine(self.checkpoints, args, target, tree_builder)
            llms[mode] = stack.enter_context(
                LLM._from_engine(self.checkpoints.target, self.tokenizer, engines[mode], setup)
            )
        return engines, llms

    def _load_peers(self, args: ResolvedArgs) -> dict[str, Contender]:
        if not self.peers:
            return {}
        model = load_peer(self.checkpoints.target, args.device, args.dtype, random_weights=self.random_weights)
        return {f"transformers {kind}": partial(answer_with_peer, model, kind) for kind in self.peers}

    def _time_contenders(
        self,
        contenders: dict[str, Contender],
        batches: list[Prompts],
        context: int,
        device: torch.device,
        on_batch: Callable[[str], object],
    ) -> list[Result]:
        concurrency = len(batches[0])
        # Transformers' prompt lookup handles only one request at a time.
        names = [name for name in contenders if concurrency == 1 or "lookup" not in name]
        for name in names:
            # Warming up touches the KV cache's memory. Transformers compiles a static cache for its full length.
            warmup_params = self.params if "static" in name else replace(self.params, max_tokens=_WARMUP_TOKENS)
            contenders[name](batches[0], warmup_params)
        results = [Result(name, concurrency, context) for name in names]
        for batch in batches:
            on_batch(f"concurrency {concurrency}, context {context}")
            for result in results:
                machine.reset_peak_memory(device)
                start = time.perf_counter()
                result.answers += contenders[result.name](batch, self.params)
                result.seconds += time.perf_counter() - start
                result.peak_bytes = max(result.peak_bytes, machine.peak_memory(device))
        return results

    def _compare_outputs(self, results: list[Result], prompts: Prompts, llms: dict[str, LLM]) -> None:
        """Record whether each contender gave the first mode's tokens, apart from any that rounding may change."""
        reference_llm = llms[self.modes[0]]
        # A peer has another random number generator and unquantised weights, so either would change its tokens.
        peers_should_match = self.params.effective_temperature == 0 and not reference_llm.setup.quantization
        reference, *others = results
        for result in others:
            is_peer = result.name not in self.modes
            if is_peer and not peers_should_match:
                continue
            may_round = is_peer or not llms[result.name].setup.batch_invariant
            differences = [
                first_difference(
                    reference_llm, prompt, expected.tokens, actual.tokens, self.params, other_may_round=may_round
                )
                for prompt, expected, actual in zip(prompts, reference.answers, result.answers)
                if expected.tokens != actual.tokens
            ]
            serious = [difference for difference in differences if difference and not difference.is_rounding]
            if serious:
                result.agreement = f"DIFFERS: {serious[0]}"
                result.wrong = not is_peer
            elif differences:
                result.agreement = f"{len(differences)} near-ties"
            else:
                result.agreement = "same"


def _answer_with_llm(llm: LLM, prompts: Prompts, params: SamplingParams) -> list[Answer]:
    answers = []
    for result in llm.generate(prompts, params):
        output = result.outputs[0]
        time_to_first_token = output.timing.time_to_first_token or 0
        decode_seconds = (output.timing.time_per_token or 0) * (output.length - 1)
        answers.append(Answer(output.token_ids, time_to_first_token, decode_seconds, output.speculation.rounds))
    return answers


def _profile_stages(result: Result, engine: EngineCore) -> None:
    """Time each stage of a round of the result's mean size, and count the bytes that such a round reads."""
    drafts_by_round = result.speculation.drafted
    if not drafts_by_round:
        return
    num_output_tokens = sum(len(answer.tokens) for answer in result.answers)
    mean_context = result.context + num_output_tokens // (2 * len(result.answers))
    mean_drafts = sum(drafts_by_round) / len(drafts_by_round)
    num_tokens = round(result.concurrency * (1 + mean_drafts))
    drafting_fraction = 1 - drafts_by_round.count(0) / len(drafts_by_round)
    result.stages = stages.time_round_stages(engine, result.concurrency, num_tokens, mean_context)
    result.read_bytes = stages.bytes_read(engine, result.concurrency, mean_context, drafting_fraction)
