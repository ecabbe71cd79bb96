"""Request handling that both servers share: defaults, limits, deadlines, health and metrics."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dspine_runtime.errors import GenerationError, check_number
from dspine_runtime.params import GuidedDecodingParams, SamplingParams

from ..generation import Generation
from ..llm import LLM
from .metrics import Sink, gauges, record_result
from .options import MAX_SECONDS, ServiceOptions

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.05


class QueueFull(RuntimeError):
    """The request is sound, and may be sent again."""


@dataclass(frozen=True)
class Ask:
    """One prompt. In `sampling` and `template`, None is unset."""

    prompt: Any = None  # Text or token ids, unless there are `messages`.
    messages: Any = None
    template: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    timeout: Any = None
    stream: bool = False
    usual_tokens: int | None = None  # Its length if neither it nor the operator gives one.


class Service:
    """It is warm once it has been made. It owns the `LLM`."""

    def __init__(self, llm: LLM, options: ServiceOptions, sink: Sink) -> None:
        self.llm, self.options, self._sink = llm, options, sink
        self._room = llm.limits.max_batch_size + options.max_queue
        self._deadlines: dict[Generation, float] = {}  # Of all that is not yet counted in the metrics.
        self._gauges: dict[str, float] = {}
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._warm_up()
        self._sweeper = threading.Thread(target=self._keep_sweeping, name="dspine-sweeper", daemon=True)
        self._sweeper.start()

    @property
    def problem(self) -> str | None:
        """Why it is unhealthy, if it is."""
        status = self.llm.status
        stalled = status.step_seconds > self.options.stall_seconds
        return status.failure or (f"a round has stalled for {status.step_seconds:.0f} s" if stalled else None)

    def start(self, read: Callable[[], Sequence[Ask]]) -> list[Generation]:
        """All that `read` gives, or none. Raises ValueError, QueueFull, or GenerationError if it is unhealthy."""
        arrived = time.monotonic()
        try:
            with self._lock:
                self._check_room(1)
            asks, params, samples = read(), list[SamplingParams](), 0
            for before, ask in zip([None, *asks], asks):
                params.append(params[-1] if before and before.sampling is ask.sampling else self._params(ask))
                self.check_size(samples := samples + params[-1].n)
            deadlines = [arrived + self._timeout(ask) for ask in asks]
            generations = [self.llm.prepare(self._prompt(ask), own, ask.stream) for ask, own in zip(asks, params)]
            with self._lock:
                self._check_room(samples)
                self.llm.submit(generations)
                self._deadlines.update(zip(generations, deadlines))
        except (ValueError, QueueFull, GenerationError) as error:
            with self._lock:
                self._sink("dspine_requests_total", 1, "invalid" if isinstance(error, ValueError) else "refused")
            raise
        return generations

    def check_size(self, samples: int) -> None:
        if samples > self._room:
            raise ValueError(f"the request has too many prompts or samples; this server takes at most {self._room}")

    def sweep(self) -> None:
        """End what is overdue, and bring the metrics up to date."""
        with self._lock:
            now, problem = time.monotonic(), self.problem
            if problem and self._gauges.get("dspine_healthy"):
                log.error("unhealthy: %s", problem)
            for generation, deadline in [*self._deadlines.items()]:
                if generation.finished:
                    del self._deadlines[generation]
                    record_result(self._sink, generation.snapshot())
                elif problem:  # The engine's thread cannot be counted on to end them.
                    for request in generation.requests:
                        request.end("error", problem)
                elif now > deadline:
                    self._deadlines[generation] = math.inf
                    generation.abort("timeout")
            for name, value in gauges(self.llm.status, not problem).items():
                if self._gauges.get(name) != value:
                    self._sink(name, value)
                    self._gauges[name] = value

    def close(self) -> None:
        """Cancels what is unfinished. A stalled engine is left to end with the process."""
        self._closing.set()
        self._sweeper.join()
        if self.llm.status.step_seconds < self.options.stall_seconds:
            self.llm.close()

    def _check_room(self, samples: int) -> None:
        if problem := self.problem:
            raise GenerationError(problem)
        unfinished = sum(not request.finished for generation in self._deadlines for request in generation.requests)
        if unfinished + samples > self._room:
            raise QueueFull(f"the queue is full ({self.options.max_queue} may wait); try again shortly")

    def _params(self, ask: Ask) -> SamplingParams:
        """A least length that the request gives outranks a default."""
        given, default = dict(ask.sampling), self.options.max_tokens or ask.usual_tokens
        if given.get("max_tokens") is None and default:
            least = given.get("min_tokens")
            given["max_tokens"] = max(default, least) if isinstance(least, int) else default
        return self.llm.recommended_params(**given)

    def _prompt(self, ask: Ask) -> Any:
        if ask.messages is None:
            return ask.prompt
        given = {name: value for name, value in ask.template.items() if value is not None}
        return self.llm.encode_chat(
            ask.messages, chat_template_kwargs={"enable_thinking": self.options.thinking} | given
        )

    def _timeout(self, ask: Ask) -> float:
        if ask.timeout is None:
            return self.options.timeout or math.inf
        return check_number("timeout", ask.timeout, 0.001, MAX_SECONDS)

    def _warm_up(self) -> None:
        """This also shows a bad default now, and not to the first client."""
        if self.options.thinking:
            self._prompt(Ask(messages=[{"role": "user", "content": "Hi"}]))
        guides = [None, *[GuidedDecodingParams(regex="[a-z ]*")] * bool(self.llm.end_tokens)]
        self.llm.generate([[0]] * len(guides), [SamplingParams(max_tokens=4, guided_decoding=x) for x in guides])
        self.sweep()

    def _keep_sweeping(self) -> None:
        while not self._closing.wait(_SWEEP_SECONDS):
            self.sweep()
