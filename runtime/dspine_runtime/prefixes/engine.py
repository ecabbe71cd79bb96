"""An engine that lets its language-model drafter write whole answers, for the requests that ask.

Such a request has three stages, each an ordinary request: the small model answers in an engine of its own, the target
prefills that answer and is asked about its prefixes, and the request itself then runs on from what was kept. The
prefix cache carries the second stage's work to the third.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from ..decoder import Decoder
from ..engine import Engine
from ..memory import fit_cache
from ..models.target import Target
from ..params import SamplingParams
from ..request import Gain, Request
from ..shapes import RoundShapes
from .rubric import Judgement, cut_points, judge
from .scoring import score_prefixes


class PrefixEngine(Engine):
    def __init__(self, *arguments: Any, small: Target, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._small = small
        self._writer: Engine | None = None
        self._stages: dict[Request, Request] = {}  # The one that is running for each request in its first two.

    @property
    def busy(self) -> bool:
        return super().busy or bool(self._writer and self._writer.busy)

    def requests(self) -> list[Request]:
        return [*super().requests(), *self._stages]

    def add(self, request: Request) -> None:
        if not request.rubric:
            return super().add(request)
        try:
            self._writer = writer = self._writer or self._start_writer()
        except ValueError as error:
            return request.end("error", f"prefix_verification cannot start: {error}")
        fits = len(request.prompt) + (request.params.min_tokens or 1) <= writer.limits.capacity
        largest = max((*request.prompt, *request.stop_tokens, *(request.params.logit_bias or ())))
        if not fits or largest >= self._small.config.vocabulary:
            return self._resume(request, [], Judgement(0, 0, {}))
        self._begin(writer, request, request.prompt, request.params, self._answered)

    def step(self) -> None:
        for request, stage in [*self._stages.items()]:
            if request.finished:
                stage.end("cancelled")
        if self._writer and self._writer.busy:
            self._writer.step()
        super().step()

    def _start_writer(self) -> Engine:
        """Its cache takes from what memory is left, so it is made only once a request asks."""
        sizes = {name: getattr(self.limits, name) for name in ("max_batch_size", "max_num_tokens")}
        sizes |= {"max_seq_len": self.limits.capacity} | (
            {} if self.limits.prefix_cache_tokens else {"prefix_cache_tokens": 0}
        )
        weights = [self._small.embedding, *self._small.parameters(), *self.decoder.target.parameters()]
        limits = fit_cache(sizes, [self._small.config], weights, self.limits.max_batch_size)
        return Engine(Decoder(self._small, None, limits), RoundShapes(1))

    def _begin(
        self, engine: Engine, request: Request, prompt: Sequence[int], params: SamplingParams, then: Callable[..., None]
    ) -> None:
        """`then` runs as the stage ends, while it still holds its pages."""

        def on_progress() -> None:
            if stage.finished:
                del self._stages[request]
                if not request.finished:
                    then(request, stage)

        ends, capacity = request.stop_tokens, engine.limits.capacity
        self._stages[request] = stage = Request(
            prompt, params, index=0, end_tokens=ends, capacity=capacity, decode=request.decode
        )
        stage.key, stage.on_progress = request.key, on_progress
        engine.add(stage)

    def _answered(self, request: Request, written: Request) -> None:
        answer = [*takewhile(lambda token: token < self.decoder.target.config.vocabulary, written.tokens)]
        shown = [token for token in answer if token not in request.stop_tokens]
        shown = shown[: self.limits.capacity - 1 - len(request.prompt)]
        if written.error or not shown:
            return self._resume(request, answer, Judgement(len(answer), 0, {}))
        params = SamplingParams(max_tokens=1, cache_salt=request.params.cache_salt)
        self._begin(self, request, [*request.prompt, *shown], params, partial(self._read, answer))

    def _read(self, answer: list[int], request: Request, trunk: Request) -> None:
        rule, rubric, start = request.params.prefix_verification, request.rubric, len(request.prompt)
        if not trunk.tokens or not (rule and rubric):
            return self._resume(request, answer, Judgement(len(answer), 0, {}))
        slot = next(seat.slot for seat in self.scheduler.seats if seat.request is trunk)
        cuts, scores = cut_points(len(trunk.prompt) - start, rule.spacing), list[float]()
        most = max(self.limits.max_num_tokens // len(rubric.suffix), 1)

        def score() -> None:
            for first in range(0, len(cuts), most):
                lengths = [start + cut for cut in cuts[first : first + most]]
                scores.extend(score_prefixes(self.decoder, slot, lengths, rubric).tolist())

        self.runner.do(score)
        request.cached_tokens = min(trunk.cached_tokens or 0, start)
        self._resume(request, answer, judge(answer, dict(zip(cuts, scores)), rule))

    def _resume(self, request: Request, answer: list[int], judgement: Judgement) -> None:
        request.judgement = judgement
        request.commit(Gain(answer[: judgement.kept]), self._clock(), is_round=False)
        if not request.finished:
            self.scheduler.waiting.appendleft(request)
