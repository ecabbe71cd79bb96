"""From generations to OpenAI's objects. A whole response is a stream of one step, so the two cannot differ."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from dspine_runtime.request import TokenLogprob

from ...generation import Generation
from ...llm import LLM
from ...outputs import CompletionOutput, RequestOutput
from .replies import Reply
from .requests import Call

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Responder:
    def __init__(self, llm: LLM, model: str, call: Call, generations: Sequence[Generation]) -> None:
        self._llm, self._call, self._generations = llm, call, generations
        kind = f"chat.completion{'.chunk' * call.stream}" if call.chat else "text_completion"
        name = f"{'chatcmpl' if call.chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        return self._head | {"choices": [choice async for choice in self._choices()], "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        async for choice in self._choices():
            yield self._head | {"choices": [choice]}
        if self._call.usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    async def _choices(self) -> AsyncIterator[Json]:
        for number, generation in enumerate(self._generations):
            samples = len(generation.requests)
            choices = {index: _Choice(self._llm, self._call, generation.snapshot()) for index in range(samples)}
            async for step in generation:
                for output in step.outputs:
                    if output.index in choices and (output.token_ids_diff or output.finish_reason):
                        yield {"index": number * samples + output.index, **choices[output.index].take(output)}
                        if output.finish_reason:
                            del choices[output.index]

    def _usage(self) -> Json:
        results = [generation.snapshot() for generation in self._generations]
        prompt = sum(len(result.prompt_token_ids) for result in results)
        output = sum(output.length for result in results for output in result.outputs)
        accepted = sum(sum(result.speculation.accepted) for result in results)
        rejected = sum(sum(result.speculation.drafted) for result in results) - accepted
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in results)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


class _Choice:
    def __init__(self, llm: LLM, call: Call, start: RequestOutput) -> None:
        self._bytes, self._call, self._first, self._offset = llm.grammars.token_bytes, call, True, 0
        self._reply = Reply(llm.tokenizer.reasoning_after(start.prompt_token_ids), call.tools) if call.chat else None
        self._echo = (start.prompt or llm.tokenizer.decode(start.prompt_token_ids)) if call.echo else ""

    def take(self, output: CompletionOutput) -> Json:
        """What is new in `output`."""
        reason: str | None = output.finish_reason
        if self._reply:
            delta = self._reply.feed(output.text_diff, last=bool(reason))
            if self._call.stream:
                body = {"delta": ({"role": "assistant", "content": ""} if self._first else {}) | delta}
            else:
                for call in delta.get("tool_calls", ()):
                    del call["index"]
                body = {"message": {"role": "assistant", "content": None if self._reply.calls else ""} | delta}
            reason = "tool_calls" if reason == "stop" and self._reply.calls else reason
        else:
            body = {"text": self._echo * self._first + output.text_diff}  # type: ignore[dict-item]
        self._first, entries = False, output.logprobs_diff
        logprobs = None if entries is None else (self._chat_logprobs if self._reply else self._text_logprobs)(entries)
        ids = {"token_ids": output.token_ids_diff} if self._call.token_ids else {}
        judged = {"prefix_verification": x._asdict()} if reason and (x := output.prefix_verification) else {}
        return {**body, "logprobs": logprobs, "finish_reason": reason, **ids, **judged}

    def _chat_logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            return {"token": self._text(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": [*self._bytes(token)]}

        return {
            "content": [
                describe(token, logprob) | {"top_logprobs": [describe(*other) for other in top.items()]}
                for token, logprob, top in entries
            ]
        }

    def _text_logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        tokens, offsets = [self._text(entry.token_id) for entry in entries], []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(entry.token_id))  # The characters begun.
        return {
            "tokens": tokens,
            "token_logprobs": [max(entry.logprob, _LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [
                {self._text(t): max(x, _LEAST_LOGPROB) for t, x in entry.top.items()} for entry in entries
            ],
            "text_offset": offsets,
        }

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")
