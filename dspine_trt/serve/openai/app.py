"""The routes, and HTTP's side of a request: the key, the body, errors, and a client that hangs up."""

import asyncio
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from dspine_runtime.errors import GenerationError
from dspine_runtime.remote.link import ROUTE

from ...generation import Generation
from ..lending import Lender
from ..service import Ask, QueueFull, Service
from .prometheus import PrometheusSink
from .requests import Call, read_call
from .responses import Json, Responder

ALIAS = "dspine"  # Every server answers to this too.
_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "rate_limit_exceeded"}


def create_app(
    service: Service, sink: PrometheusSink, model: str, api_key: str | None, lender: Lender | None = None
) -> FastAPI:
    async def authorise(request: Request) -> None:
        """Without a key, any web page that the operator opens could otherwise use a server on loopback."""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), api_key.encode())
        ):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
        if not api_key and "origin" in request.headers:
            raise HTTPException(403, "requests from a browser need a server that has an API key")

    app, v1 = FastAPI(openapi_url=None), APIRouter(prefix="/v1", dependencies=[Depends(authorise)])
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "dspine-trt"}
    card["max_model_len"] = service.llm.limits.capacity

    def check_model(name: Any) -> None:
        if name not in (None, model, ALIAS):
            raise HTTPException(404, f"the model {name!r:.80} is not served here; {model} is")

    async def answer(request: Request, *, chat: bool) -> Response:
        data, calls = await _read_body(request, service.options.max_body_bytes), list[Call]()

        def read() -> Sequence[Ask]:
            check_model((body := _parse(data)).get("model"))
            calls.append(read_call(body, service, chat=chat))
            return calls[0].asks

        generations = await run_in_threadpool(service.start, read)
        return _Answer(Responder(service.llm, model, calls[0], generations), generations, calls[0].stream)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, chat=True)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, chat=False)

    @v1.post(ROUTE.removeprefix("/v1"))
    async def drafts(request: Request) -> Response:
        if not lender:
            raise HTTPException(404, "this server does not lend its model; start it with --lend")
        return _json(await lender.answer(_parse(await _read_body(request, service.options.max_body_bytes))))

    @v1.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @v1.get("/models/{name:path}")
    async def one_model(name: str) -> Response:
        check_model(name)
        return _json(card)

    @app.get("/health")
    async def health() -> Response:
        return _error(503, problem) if (problem := service.problem) else _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        service.sweep()
        return Response(sink.render(), media_type="text/plain; version=0.0.4")

    app.include_router(v1)
    for kind in (HTTPException, ValueError, QueueFull, GenerationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


class _Answer(Response):
    """Whatever ends it, such as the client hanging up, nothing of the request goes on running."""

    def __init__(self, responder: Responder, generations: Sequence[Generation], stream: bool) -> None:
        super().__init__()
        self._responder, self._generations, self._stream = responder, generations, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hang_up = asyncio.ensure_future(receive())  # The body has been read, so no other message can come.
        hang_up.add_done_callback(self._abort)
        try:
            await (self._send_events(send) if self._stream else (await self._whole())(scope, receive, send))
        finally:
            hang_up.cancel()

    async def _whole(self) -> Response:
        try:
            return _json(await self._responder.whole())
        except GenerationError as error:
            return _error(500, str(error))

    async def _send_events(self, send: Send) -> None:
        async def event(data: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        headers = {b"content-type": b"text/event-stream", b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
        await send({"type": "http.response.start", "status": 200, "headers": [*headers.items()]})
        try:
            async for chunk in self._responder.chunks():
                await event(json.dumps(chunk))
        except GenerationError as error:
            await event(json.dumps(_problem(500, str(error))))
        await event("[DONE]", more=False)

    def _abort(self, hang_up: object) -> None:
        for generation in self._generations:
            if not generation.finished:
                generation.abort()


async def _read_body(request: Request, limit: int) -> bytearray:
    data, refusal = bytearray(), HTTPException(413, f"the body is over this server's limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    async for piece in request.stream():
        data += piece
        if len(data) > limit:
            raise refusal
    return data


def _parse(data: bytearray) -> Json:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("the body must be a JSON object")
    return body


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _error(error.status_code, error.detail, error.headers)
    if isinstance(error, QueueFull):
        return _error(429, str(error), {"Retry-After": "1"})
    if isinstance(error, ValueError | GenerationError | ClientDisconnect):
        return _error(503 if isinstance(error, GenerationError) else 400, str(error))
    return _error(500, "the server failed; its log has the cause")


def _problem(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": _CODES.get(status)}}


def _error(status: int, message: str, headers: Any = None) -> Response:
    return _json(_problem(status, message), status, headers)


def _json(value: Json, status: int = 200, headers: Any = None) -> Response:
    """ASCII, so that a lone surrogate in a client's text cannot fail the response."""
    return Response(json.dumps(value), status, headers, "application/json")
