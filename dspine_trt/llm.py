"""The Python API."""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Concatenate, ParamSpec, Self, overload

import numpy as np

from dspine_runtime.checkpoints.target import TargetCheckpoint
from dspine_runtime.core.request import FinishReason, Request
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.engine.prefix_verification.plugin import PrefixVerifier
from dspine_runtime.engine.thread import EngineThread, Status
from dspine_runtime.loader.engine_args import EngineArgs
from dspine_runtime.loader.load import ResolvedConfig, load_engine
from dspine_runtime.loader.resolve import resolve_config
from dspine_runtime.sampling_params import SamplingParams
from dspine_runtime.text.messages import Message
from dspine_runtime.text.tokenizer import Tokenizer
from dspine_runtime.utils.errors import GenerationError

from .defaults import open_checkpoints
from .generation import Generation
from .input_processor import InputProcessor, as_list
from .outputs import RequestOutput

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None

_P = ParamSpec("_P")


def _with_signature_of(
    declaration: Callable[_P, EngineArgs],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, _P], None]]:
    """Show type checkers and `help()` that the decorated `__init__` takes the arguments of `EngineArgs`."""

    def decorate(init: Any) -> Any:
        signature = inspect.signature(declaration)
        self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        init.__signature__ = signature.replace(parameters=[self_parameter, *signature.parameters.values()])
        init.__doc__ = "\n".join(f"{option.name}: {option.metadata['help']}" for option in fields(EngineArgs))
        return init

    return decorate


class LLM:
    """A target model, and a drafter that speeds it up without changing its answers.

    It takes the options of `EngineArgs`, which `docs/api.md` describes. It owns the tokenizer and the engine's thread.
    Its methods may be called from several threads at once, and their requests are batched together.
    """

    @_with_signature_of(EngineArgs)
    def __init__(self, *positional: Any, **options: Any) -> None:
        args = EngineArgs(*positional, **options)
        checkpoints = open_checkpoints(args)
        tokenizer = checkpoints.target.tokenizer
        resolved = resolve_config(checkpoints, **args.values("target", "drafting", "limits"))
        engine, setup = load_engine(checkpoints, resolved)
        self._start(checkpoints.target, tokenizer, engine, setup)

    @classmethod
    def _from_engine(
        cls, target: TargetCheckpoint, tokenizer: Tokenizer, engine: EngineCore, setup: ResolvedConfig
    ) -> Self:
        """Wrap an engine that is already loaded. The benchmark uses this, since its engines share one target."""
        llm = cls.__new__(cls)
        llm._start(target, tokenizer, engine, setup)
        return llm

    def _start(self, target: TargetCheckpoint, tokenizer: Tokenizer, engine: EngineCore, setup: ResolvedConfig) -> None:
        self.tokenizer = tokenizer
        self.setup = setup
        self.limits = engine.limits
        self._engine_thread = EngineThread(engine)
        self._input_processor = InputProcessor(
            target,
            tokenizer,
            engine.limits,
            verifies_prefixes=any(isinstance(plugin, PrefixVerifier) for plugin in engine.plugins),
        )
        self._generation_config = target.generation
        self.grammars = self._input_processor.grammars
        self.end_tokens = target.end_tokens
        self._finalizer = weakref.finalize(self, self._engine_thread.close)

    @overload
    def generate(self, inputs: str | Sequence[int], sampling_params: Params = None) -> RequestOutput: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, inputs: Sequence[Prompt], sampling_params: Params = None) -> list[RequestOutput]: ...
    def generate(self, inputs: Any, sampling_params: Params = None) -> RequestOutput | list[RequestOutput]:
        """Continue text or token ids. One prompt gives one result, and a list of prompts gives a list."""
        inputs = as_list(inputs)
        several = isinstance(inputs, list | tuple) and bool(inputs) and not isinstance(inputs[0], int | np.integer)
        results = self._complete(inputs if several else [inputs], sampling_params)
        return results if several else results[0]

    @overload
    def chat(self, messages: Sequence[Message], sampling_params: Params = None, **arguments: Any) -> RequestOutput: ...
    @overload
    def chat(
        self, messages: Sequence[Sequence[Message]], sampling_params: Params = None, **arguments: Any
    ) -> list[RequestOutput]: ...
    def chat(
        self, messages: Any, sampling_params: Params = None, **arguments: Any
    ) -> RequestOutput | list[RequestOutput]:
        """Answer one conversation, or a list of them. `arguments` are as in `encode_chat`."""
        several = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        conversations = messages if several else [messages]
        prompts = [self.encode_chat(conversation, **arguments) for conversation in conversations]
        results = self._complete(prompts, sampling_params)
        return results if several else results[0]

    def encode_chat(
        self, messages: Sequence[Message], *, chat_template_kwargs: Mapping[str, Any] | None = None, **arguments: Any
    ) -> list[int]:
        """Return a conversation's token ids.

        The chat template's arguments, such as `enable_thinking`, may be keywords or go in `chat_template_kwargs`.
        """
        if not isinstance(chat_template_kwargs or {}, Mapping):
            raise ValueError(f"chat_template_kwargs must be a mapping, not {chat_template_kwargs!r:.60}")
        return self.tokenizer.encode_chat(messages, {**(chat_template_kwargs or {}), **arguments}, self.limits.capacity)

    def generate_async(
        self, inputs: Prompt, sampling_params: SamplingParams | None = None, streaming: bool = False
    ) -> Generation:
        """Start one prompt, and return at once."""
        generation = self.prepare(inputs, sampling_params, streaming)
        self.submit([generation])
        return generation

    def prepare(self, inputs: Any, sampling_params: Any = None, streaming: bool = False) -> Generation:
        """Tokenize and validate one prompt without starting it. Pass the result to `submit`."""
        requests = self._input_processor.requests(inputs, sampling_params)
        return Generation(inputs if isinstance(inputs, str) else None, requests, streaming, self._abort)

    def submit(self, generations: Sequence[Generation]) -> None:
        """Start generations that `prepare` made. They all reach the engine in the same step."""
        self._engine_thread.submit([request for generation in generations for request in generation.requests])

    @property
    def status(self) -> Status:
        """The engine's current load and health."""
        return self._engine_thread.status

    def recommended_params(self, **given: Any) -> SamplingParams:
        """Return `SamplingParams(**given)`, with unset values taken from the model's `generation_config.json`."""
        config = self._generation_config
        values: dict[str, Any] = {}
        kinds: dict[str, type] = {"repetition_penalty": float}
        if config.get("do_sample", bool, False):
            values["temperature"] = 1.0
            kinds |= {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
        values |= {name: config.get(name, kind) for name, kind in kinds.items() if name in config}
        values |= {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**values)

    def close(self) -> None:
        """Cancel unfinished requests and free the models."""
        self._finalizer()

    shutdown = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _complete(self, prompts: Sequence[Prompt], params: Params) -> list[RequestOutput]:
        """Run prompts to their ends. None of them starts unless all are valid."""
        all_params = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(all_params) != len(prompts):
            raise ValueError(f"sampling_params has {len(all_params)} entries for {len(prompts)} prompts")
        generations = []
        for index, (prompt, prompt_params) in enumerate(zip(prompts, all_params)):
            try:
                generations.append(self.prepare(prompt, prompt_params))
            except ValueError as error:
                raise error if len(prompts) == 1 else ValueError(f"inputs[{index}]: {error}") from None
        requests = [request for generation in generations for request in generation.requests]
        self.submit(generations)
        try:
            for generation in generations:
                generation.wait()
        except BaseException:  # After Ctrl-C, for example, nobody is left to read the results.
            self._engine_thread.abort(requests)
            raise
        results = [generation.snapshot() for generation in generations]
        if errors := [request.error for request in requests if request.error]:
            raise GenerationError(errors[0], results)
        return results

    def _abort(self, requests: Sequence[Request], reason: FinishReason) -> None:
        """Each `Generation` holds this bound method, which keeps the `LLM` alive while its results may be read."""
        self._engine_thread.abort(requests, reason)
