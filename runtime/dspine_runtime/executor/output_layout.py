"""A pass's results as one int32 matrix with a row for each request, so that they reach the host in one copy."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.accept import AcceptCounts
from dspine_plugins.log_sum_exp import log_sum_exp
from dspine_runtime.core.round_shapes import SamplerMode
from dspine_runtime.core.scheduler_output import StepOutput, TokenLogprob
from dspine_runtime.sampling_params import MAX_LOGPROBS
from dspine_runtime.spec_decode.drafter import Tree


class AcceptResult(NamedTuple):
    """The outputs of the `accept` operator."""

    path: Tensor  # [requests, steps]: the node after which each emitted token was sampled.
    tokens: Tensor  # [requests, steps]
    accept_counts: Tensor  # [requests, fields of `AcceptCounts`]


class Sections(NamedTuple):
    """The width of each part of a row, in order. Floats are stored as their bits."""

    accept_counts: int
    tokens: int
    draft_checksum: int  # The sum of the drafter's logits, which shows whether they were all finite.
    draft_scores: int
    calibration_features: int
    logprobs: int


class OutputLayout(NamedTuple):
    """It writes the matrix on the device, and reads it on the host."""

    steps: int  # The most tokens that a request can emit.
    nodes: int
    feature_width: int  # The number of calibration features for each request.
    sampler_mode: SamplerMode
    vocabulary: int

    @property
    def top(self) -> int:
        """How many of the likeliest tokens come with each logprob."""
        return min(MAX_LOGPROBS, self.vocabulary)

    @property
    def sections(self) -> Sections:
        return Sections(
            accept_counts=len(AcceptCounts._fields),
            tokens=self.steps,
            draft_checksum=int(self.nodes > 1),
            draft_scores=self.nodes - 1,
            calibration_features=self.feature_width,
            logprobs=self.steps * (1 + 2 * self.top) if self.sampler_mode is SamplerMode.FULL else 0,
        )

    @property
    def width(self) -> int:
        return sum(self.sections)

    def write(self, accepted: AcceptResult, logits: Tensor, tree: Tree | None = None) -> Tensor:
        columns = [accepted.accept_counts, accepted.tokens]
        if tree and self.nodes > 1:
            checksums = tree.scores[:, :1] if tree.logits is None else tree.logits.flatten(1).sum(1, keepdim=True)
            columns.append(checksums.view(torch.int32))
            columns.append(tree.scores[:, 1:].view(torch.int32))
            if tree.calibration_features:
                columns.append(tree.calibration_features(accepted.tokens).view(torch.int32))
        if self.sampler_mode is SamplerMode.FULL:
            columns.append(self._write_logprobs(accepted, logits))
        return torch.cat(columns, 1)

    def read(self, matrix: np.ndarray) -> tuple[list[StepOutput], np.ndarray]:
        """Each request's output, and its calibration features."""
        bounds = pairwise(accumulate(self.sections, initial=0))
        all_counts, tokens, checksums, scores, features, entries = (matrix[:, start:end] for start, end in bounds)
        accept_probs = np.exp(scores.view(np.float32))
        draft_is_finite = np.isfinite(checksums.view(np.float32))
        outputs = []
        for request, fields in enumerate(all_counts.tolist()):
            counts = AcceptCounts(*fields)
            emitted = tokens[request, : counts.emitted].tolist()
            drafted = self.nodes > 1 and bool(emitted)
            outputs.append(
                StepOutput(
                    tokens=emitted,
                    accepted=counts.accepted,
                    drafted=counts.drafted,
                    logprobs=self._read_logprobs(emitted, entries[request]),
                    failed=bool(counts.failed),
                    draft_failed=drafted and not draft_is_finite[request, 0],
                    accept_probs=accept_probs[request] if drafted else None,
                )
            )
        return outputs, features.view(np.float32)

    def _write_logprobs(self, accepted: AcceptResult, logits: Tensor) -> Tensor:
        """For each emitted token: the likeliest ids, then its own logprob, and then theirs."""
        top_logits, top_ids = logits.topk(self.top)
        emitted_logits = logits[accepted.path, accepted.tokens][..., None]
        normalizers = log_sum_exp(logits)[accepted.path][..., None]
        logprobs = torch.cat((emitted_logits, top_logits[accepted.path]), -1).float() - normalizers
        return torch.cat((top_ids[accepted.path].int(), logprobs.view(torch.int32)), -1).flatten(1)

    def _read_logprobs(self, tokens: list[int], entries: np.ndarray) -> list[TokenLogprob]:
        if self.sampler_mode is not SamplerMode.FULL:
            return []
        logprobs = []
        for token, entry in zip(tokens, entries.reshape(self.steps, -1)):
            top_ids = entry[: self.top].tolist()
            logprob, *top_logprobs = entry[self.top :].view(np.float32).tolist()
            logprobs.append(TokenLogprob(token, logprob, dict(zip(top_ids, top_logprobs))))
        return logprobs
