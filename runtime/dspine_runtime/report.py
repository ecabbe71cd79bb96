"""What a pass tells the host, as one int32 matrix with a row for each request, so that it returns in one copy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.acceptance import Tally

from .params import MAX_LOGPROBS
from .request import Gain, TokenLogprob
from .state import Sampler

_HEADER = len(Tally._fields) + 1


class ReportFormat(NamedTuple):
    """A row is the tally, whether the draft failed, `steps` tokens, and for `Sampler.FULL` each step's logprobs."""

    steps: int
    sampler: Sampler
    vocabulary: int

    @property
    def top(self) -> int:
        return min(MAX_LOGPROBS, self.vocabulary)

    @property
    def width(self) -> int:
        return _HEADER + self.steps * (2 + 2 * self.top if self.sampler is Sampler.FULL else 1)

    def write(self, tally: Tensor, draft_failed: Tensor, tokens: Tensor, logits: Tensor, path: Tensor) -> Tensor:
        columns = [tally, draft_failed[:, None].int(), tokens]
        if self.sampler is Sampler.FULL:
            logprobs = logits[path].log_softmax(-1, dtype=torch.float32)
            values, ids = logprobs.topk(self.top)
            values = torch.cat((logprobs.gather(-1, tokens[..., None].long()), values), -1)
            columns.append(torch.cat((ids.int(), values.view(torch.int32)), -1).flatten(1))
        return torch.cat(columns, 1)

    def read(self, row: np.ndarray) -> Gain:
        *counts, draft_failed = row[:_HEADER].tolist()
        tally = Tally(*counts)
        tokens = row[_HEADER : _HEADER + tally.emitted].tolist()
        logprobs = []
        for token, entry in zip(tokens, row[_HEADER + self.steps :].reshape(self.steps, -1)):
            if self.sampler is Sampler.FULL:
                own, *top = entry[self.top :].view(np.float32).tolist()
                logprobs.append(TokenLogprob(token, own, dict(zip(entry[: self.top].tolist(), top))))
        return Gain(tokens, tally.accepted, tally.drafted, logprobs, bool(tally.failed), bool(draft_failed))
