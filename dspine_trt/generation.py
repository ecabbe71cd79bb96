"""A prompt that is being answered: wait for it, stream it or abort it, from any thread or event loop."""

import asyncio
import contextlib
import itertools
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from typing import Any

from dspine_runtime.errors import GenerationError
from dspine_runtime.request import FinishReason, Progress, Request

from .outputs import CompletionOutput, RequestOutput

_ids = itertools.count()


class Generation:
    """A reader that falls behind gets all that it missed in one step, so nothing queues up for it."""

    def __init__(
        self,
        prompt: str | None,
        requests: Sequence[Request],
        streaming: bool,
        abort: Callable[[Sequence[Request], FinishReason], None],
    ) -> None:
        self.request_id, self.requests = next(_ids), requests
        self._prompt, self._streaming, self._abort, self._submitted = prompt, streaming, abort, time.perf_counter()
        self._listeners: dict[Callable[[], object], bool] = {}  # Whether each wants every step, or only the last.
        for request in requests:
            request.on_progress = self._notify

    @property
    def finished(self) -> bool:
        return all(request.finished for request in self.requests)

    @property
    def outputs(self) -> list[CompletionOutput]:
        """The samples as they stand."""
        return self.snapshot().outputs

    def snapshot(self, since: RequestOutput | None = None) -> RequestOutput:
        marks = [output.progress for output in since.outputs] if since else [Progress()] * len(self.requests)
        outputs = [CompletionOutput(request, mark, self._submitted) for request, mark in zip(self.requests, marks)]
        return RequestOutput(self.request_id, self._prompt, self.requests[0].prompt, outputs)

    def abort(self, reason: FinishReason = "cancelled") -> None:
        """What is unfinished ends for that reason, with the tokens that it has."""
        self._abort(self.requests, reason)

    def wait(self, timeout: float | None = None) -> None:
        done = threading.Event()
        with self._listening(done.set, every_step=False):
            if not self.finished and not done.wait(timeout):
                raise TimeoutError(f"the request is still running after {timeout} s")

    def result(self, timeout: float | None = None) -> RequestOutput:
        self.wait(timeout)
        return _checked(self.snapshot())

    async def aresult(self) -> RequestOutput:
        async for _ in self._steps(every_step=False):
            pass
        return self.snapshot()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[RequestOutput]:
        changed, step = threading.Event(), None
        with self._listening(changed.set, self._streaming):
            while not (step and step.finished):
                changed.clear()
                if following := self._step_after(step, self._streaming):
                    yield (step := following)
                else:
                    changed.wait()

    def __aiter__(self) -> AsyncIterator[RequestOutput]:
        return self._steps(self._streaming)

    async def _steps(self, every_step: bool) -> AsyncIterator[RequestOutput]:
        changed, step, loop = asyncio.Event(), None, asyncio.get_running_loop()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The reader's loop has closed.
                loop.call_soon_threadsafe(changed.set)

        with self._listening(wake, every_step):
            while not (step and step.finished):
                changed.clear()
                if following := self._step_after(step, every_step):
                    yield (step := following)
                else:
                    try:
                        await changed.wait()
                    except asyncio.CancelledError:  # As with a task, cancelling the wait cancels the work.
                        self.abort()
                        raise

    def _step_after(self, previous: RequestOutput | None, every_step: bool) -> RequestOutput | None:
        step = _checked(self.snapshot(previous))
        before = [output.progress for output in previous.outputs] if previous else [Progress()] * len(self.requests)
        return step if step.finished or (every_step and before != [out.progress for out in step.outputs]) else None

    @contextlib.contextmanager
    def _listening(self, listener: Callable[[], object], every_step: bool) -> Iterator[None]:
        self._listeners[listener] = every_step
        try:
            yield
        finally:
            del self._listeners[listener]

    def _notify(self) -> None:
        """Called on the engine's thread."""
        for listener, every_step in self._listeners.copy().items():
            if every_step or self.finished:
                listener()


def _checked(result: RequestOutput) -> RequestOutput:
    if result.finished and (errors := [output.error for output in result.outputs if output.error]):
        raise GenerationError(errors[0], [result])
    return result
