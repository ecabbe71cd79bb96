"""The decoupled Python model. `execute` only starts requests, and one thread sends all of their responses."""

import asyncio
import json
import os
import signal
import threading
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as pb

from dspine_runtime.errors import GenerationError

from ...generation import Generation
from ...llm import LLM
from ..metrics import METRICS
from ..options import ServiceOptions
from ..service import Ask, QueueFull, Service
from .inputs import Row, as_ask, read_rows
from .launcher import LAUNCHER
from .outputs import responses
from .settings import read_settings

_POLL_SECONDS = 0.25  # Each question about a request is a round trip to the server's process.
_FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        _check_numpy()
        settings = read_settings(json.loads(arguments["model_config"]), Path(arguments["model_repository"]))
        options = ServiceOptions(**{x.name: settings.pop(x.name) for x in fields(ServiceOptions) if x.name in settings})
        on_gpu = arguments["model_instance_kind"] == "GPU"
        llm = LLM(device=f"cuda:{arguments['model_instance_device_id']}" if on_gpu else "cpu", **settings)
        labels = {"model": arguments["model_name"], "model_instance": arguments["model_instance_name"]}
        self._service = Service(llm, options, _TritonSink(labels))
        self._loop, self._live = asyncio.new_event_loop(), dict[Any, Sequence[Generation]]()
        self._closing, self._launcher = False, os.environ.get(LAUNCHER)
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._watch(),), daemon=True)
        self._thread.start()

    def is_ready(self) -> bool:
        """Only newer servers ask."""
        return not self._service.problem

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            self._start(request, request.get_response_sender())

    def finalize(self) -> None:
        self._launcher = None  # A closed service has a problem, but not one to report.
        self._service.close()
        self._closing = True
        self._thread.join()

    def _start(self, request: Any, sender: Any) -> None:
        rows: list[Row] = []

        def read() -> list[Ask]:
            tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            rows.extend(read_rows(tensors, json.loads(request.parameters()), self._service.options.max_body_bytes))
            return [as_ask(row) for row in rows]

        try:
            generations = self._service.start(read)
        except Exception as error:
            _fail(sender, error, GenerationError)
        else:
            self._live[sender] = generations
            asyncio.run_coroutine_threadsafe(self._respond(sender, rows, generations), self._loop)

    async def _respond(self, sender: Any, rows: Sequence[Row], generations: Sequence[Generation]) -> None:
        """The sender takes nothing after its final flag, not even a question."""
        try:
            for index, (row, generation) in enumerate(zip(rows, generations)):
                async for tensors, last in responses(generation, row, index):
                    response = pb.InferenceResponse([pb.Tensor(*item) for item in tensors.items()])
                    sender.send(response, flags=_FINAL if last and index == len(rows) - 1 else 0)
        except Exception as error:
            _abort(generations)
            _fail(sender, error)
        finally:
            del self._live[sender]

    async def _watch(self) -> None:
        while not (self._closing and (not self._live or self._service.problem)):
            await asyncio.sleep(_POLL_SECONDS)
            for sender, generations in self._live.copy().items():
                if sender.is_cancelled():
                    _abort(generations)
            if self._service.problem and (launcher := self._launcher):
                os.kill(int(launcher), signal.SIGUSR1)
                self._launcher = None


class _TritonSink:
    def __init__(self, labels: dict[str, str]) -> None:
        self._families, self._record = [], {}
        kinds = {"counter": "increment", "gauge": "set", "histogram": "observe"}
        for name, (kind, description, buckets, outcomes) in METRICS.items():
            self._families.append(family := pb.MetricFamily(name, description, getattr(pb.MetricFamily, kind.upper())))
            for outcome in outcomes:
                options = {"buckets": [*buckets]} if buckets else {}
                metric = family.Metric(labels=labels | ({"outcome": outcome} if outcome else {}), **options)
                self._record[name, outcome] = getattr(metric, kinds[kind])

    def __call__(self, name: str, value: float, outcome: str | None = None) -> None:
        self._record[name, outcome](float(value))


def _abort(generations: Sequence[Generation]) -> None:
    for generation in generations:
        generation.abort()


def _fail(sender: Any, error: Exception, *retryable: type) -> None:
    code = "UNAVAILABLE" if isinstance(error, (QueueFull, *retryable)) else "INTERNAL"
    code = "INVALID_ARG" if isinstance(error, ValueError) else code
    message = str(error).encode(errors="backslashreplace").decode()
    sender.send(pb.InferenceResponse(error=pb.TritonError(message, getattr(pb.TritonError, code))), flags=_FINAL)


def _check_numpy() -> None:
    """A backend built for NumPy 1 loads under NumPy 2, and then gives each tensor its first element throughout."""
    if pb.Tensor.from_dlpack("check", torch.arange(3, dtype=torch.int32)).as_numpy().tolist() != [0, 1, 2]:
        raise RuntimeError(f"this server's Python backend corrupts inputs under NumPy {np.__version__}; use 1.26")
