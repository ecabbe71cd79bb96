"""What the device knows of each running request, so that a round needs nothing from the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.accept import MAX_NODES
from dspine_plugins.advance import advance_requests
from dspine_plugins.gather import gather_requests
from dspine_plugins.sample import SamplingMetadata
from dspine_runtime.core.limits import Limits
from dspine_runtime.core.scheduler_output import NewPage, NewRequest
from dspine_runtime.utils.device import upload


class Batch(NamedTuple):
    """The state of a round's requests as the round begins. Each tensor has one row for each request."""

    req_indices: Tensor
    context_lens: Tensor
    anchors: Tensor  # Each request's newest token, which the target has not seen yet.
    page_table: Tensor
    max_tree_sizes: Tensor  # The most nodes that its tree may have. It is 0 if the request has stopped.


class RequestStates:
    """Tables on the device with one row for each request index. Row 0 belongs to padding.

    The tensors are only ever changed in place, because CUDA graphs hold their addresses.
    """

    def __init__(self, limits: Limits, vocabulary: int, steps: int, device: torch.device) -> None:
        """`steps` is the most tokens that one round can emit for a request."""

        def table(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(limits.max_batch_size + 1, *shape, dtype=dtype, device=device)

        self.device = device
        self._capacity = limits.capacity
        self.tokens = table(limits.capacity + steps + 1)  # The prompt and the output. Past the anchor it holds junk.
        self.context_lens = table()  # The tokens in the KV cache. This is also the anchor's position.
        self.remaining = table()  # The tokens that the request may still emit. At 0, rounds leave it unchanged.
        self.max_tree_sizes = table()  # With the root, so it is 1 for a request that has opted out of speculation.
        self.page_table = table(limits.table_width)
        self.draft_table = table(limits.table_width) if limits.window else self.page_table

        self.sampling_metadata = table(len(SamplingMetadata._fields), dtype=torch.float32)
        self.seeds = table(2)
        self.stop_mask = table(vocabulary, dtype=torch.bool)
        self.bias = table(vocabulary, dtype=torch.float32)
        self.counts = table(vocabulary)  # How often each token occurs in the output.
        self.prompt_mask = table(vocabulary, dtype=torch.bool)  # Which tokens occur in the prompt.
        self.reset()

    def reset(self) -> None:
        """Stop every request and unmap its pages. `add_request` writes the other tables before they are next read."""
        tables = self.context_lens, self.remaining, self.max_tree_sizes, self.tokens, self.page_table, self.draft_table
        for table in tables:
            table.zero_()
        self.sampling_metadata.copy_(upload(SamplingMetadata(), self.device, np.float32))

    def gather(self, req_indices: Tensor) -> Batch:
        tables = self.context_lens, self.tokens, self.page_table, self.remaining, self.max_tree_sizes
        return Batch(req_indices, *gather_requests(req_indices, *tables, capacity=self._capacity))

    def add_request(self, request: NewRequest) -> None:
        """Fill a request's rows. Its last token is the anchor, so they are right for when its prefill has finished."""
        index = request.req_index
        params = request.params
        num_tokens = len(request.token_ids)
        tokens = self.tokens[index, :num_tokens].copy_(upload(request.token_ids, self.device))
        prompt = tokens[: request.num_prompt_tokens]
        output = tokens[request.num_prompt_tokens :]
        max_drafts = min(params.max_draft_tokens or MAX_NODES, MAX_NODES) if params.speculation else 0
        self.context_lens[index].fill_(num_tokens - 1)
        self.remaining[index].fill_(request.max_tokens - len(output))
        self.max_tree_sizes[index].fill_(max_drafts + 1)

        self.seeds[index] = upload(request.seeds, self.device)
        self.sampling_metadata[index] = upload(self._sampling_metadata_of(request), self.device, np.float32)
        stop_token_ids = upload([*request.stop_token_ids], self.device, np.int64)
        self.stop_mask[index].zero_().index_fill_(0, stop_token_ids, True)
        self.prompt_mask[index].zero_().index_fill_(0, prompt.long(), True)
        self.counts[index].zero_().index_add_(0, output, torch.ones_like(output))
        self.bias[index].zero_()
        if params.logit_bias:
            biased_tokens = upload([*params.logit_bias], self.device)
            values = upload([*params.logit_bias.values()], self.device, np.float32)
            self.bias[index].index_add_(0, biased_tokens, values)

    def map_pages(self, new_pages: Sequence[NewPage]) -> None:
        req_indices, columns, pages, draft_pages = upload(new_pages, self.device).unbind(1)
        self.page_table[req_indices, columns] = pages
        if self.draft_table is not self.page_table:
            self.draft_table[req_indices, columns] = draft_pages

    def advance(self, req_indices: Tensor, tokens: Tensor, accept_counts: Tensor) -> None:
        """Append the tokens that `accept` has emitted."""
        tables = self.tokens, self.context_lens, self.remaining, self.counts
        advance_requests(req_indices, tokens, accept_counts, *tables)

    def _sampling_metadata_of(self, request: NewRequest) -> SamplingMetadata:
        params = request.params
        vocabulary = self.stop_mask.shape[1]
        return SamplingMetadata(
            temperature=params.effective_temperature,
            top_k=min(params.top_k or vocabulary, vocabulary),
            top_p=params.top_p or 1,
            min_p=params.min_p or 0,
            repetition_penalty=params.repetition_penalty or 1,
            presence_penalty=params.presence_penalty or 0,
            frequency_penalty=params.frequency_penalty or 0,
            min_length=request.num_prompt_tokens + min(params.min_tokens or 0, request.max_tokens),
        )
