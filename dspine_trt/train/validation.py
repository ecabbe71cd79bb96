"""Validation: the acceptance length on conversations that training never sees, with the drafter code that serves."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.core.limits import PAGE_SIZE, Limits
from dspine_runtime.layers.linear import pack_weights
from dspine_runtime.layers.quantization import DenseMatrix
from dspine_runtime.layers.weight_loader import Reader
from dspine_runtime.models.drafters.block import ContextGraph
from dspine_runtime.models.drafters.registry import make_block_graph, make_tables
from dspine_runtime.spec_decode.block_drafter import Backend, BlockPass
from dspine_runtime.utils.device import upload

from .data.examples import Example

# A CPU replays this many conversations at a time, so that a validation that is cut short has finished some of them.
_CPU_BATCH_SIZE = 8


class ValidationResult(NamedTuple):
    """The rounds that a validation replayed. `is_complete` is false if it was cut short."""

    tokens_per_round: list[int]
    num_conversations: int
    is_complete: bool

    @property
    def acceptance_length(self) -> float:
        return sum(self.tokens_per_round) / len(self.tokens_per_round)


@torch.inference_mode()
def replay(
    config: BlockConfig,
    read: Reader,
    embedding: Tensor,
    head: Tensor,
    examples: list[Example],
    aux_hidden_states: Iterable[Tensor],
    should_stop: Callable[[], bool] = lambda: False,
) -> ValidationResult:
    """Count the tokens that each round of chain speculation would emit if the target gave these answers again.

    For greedy answers, the runtime would count the same. `aux_hidden_states` yields one tensor of shape
    [tokens, target layers, hidden] for each example. `should_stop` is called after each example's context is cached and
    after each round, but at least one round is always replayed.
    """
    pages_per_example = math.ceil(max(len(example.tokens) for example in examples) / PAGE_SIZE)
    slots_per_example = pages_per_example * PAGE_SIZE
    batch_size = _CPU_BATCH_SIZE if embedding.is_cpu else len(examples)
    limits = Limits(1, slots_per_example, 1, batch_size * slots_per_example)
    drafter = _load_drafter(config, read, embedding, head, limits)

    unread_states = iter(aux_hidden_states)
    tokens_per_round: list[int] = []
    num_started = 0
    while num_started < len(examples):
        batch: list[Example] = []
        for example in examples[num_started : num_started + batch_size]:
            hidden_states = next(unread_states).flatten(1).to(embedding)
            positions = torch.arange(len(hidden_states), dtype=torch.int32, device=embedding.device)
            slot_mapping = positions + len(batch) * slots_per_example
            drafter.update_context(hidden_states, positions, slot_mapping)
            batch.append(example)
            if should_stop():
                break
        num_started += len(batch)
        for counts in _replay_rounds(drafter, batch, pages_per_example):
            tokens_per_round += counts
            if should_stop():
                return ValidationResult(tokens_per_round, num_started, is_complete=False)
    return ValidationResult(tokens_per_round, num_started, is_complete=True)


def _load_drafter(config: BlockConfig, read: Reader, embedding: Tensor, head: Tensor, limits: Limits) -> BlockPass:
    context_graph = ContextGraph(config, read)
    block_graph = make_block_graph(config, read)
    pack_weights(block_graph, embedding.dtype)
    tables = make_tables(config, read, head, DenseMatrix(head).packed(head.dtype))
    return BlockPass(config, Backend("torch", context_graph, block_graph), embedding, tables, limits)


def _replay_rounds(drafter: BlockPass, examples: list[Example], pages_per_example: int) -> Iterator[list[int]]:
    """Yield, for each round, the number of tokens that each unfinished example emits.

    The examples' contexts must be in the drafter's KV cache already, one after another, `pages_per_example` apart.
    """
    device = drafter.kv_caches.device
    anchors = {index: _next_anchor(example, 0) for index, example in enumerate(examples)}
    while True:
        unfinished = {index: anchor for index, anchor in anchors.items() if anchor is not None}
        if not unfinished:
            return
        indices = list(unfinished)
        context_lens = list(unfinished.values())
        anchor_tokens = [examples[index].tokens[anchor] for index, anchor in unfinished.items()]
        page_tables = np.array(indices)[:, None] * pages_per_example + np.arange(pages_per_example)
        inputs = upload(anchor_tokens, device), upload(context_lens, device), upload(page_tables, device)
        candidates, transitions, *_ = drafter.draft(*inputs)
        best_children = transitions.argmax(-1)
        counts = []
        for index, candidate_ids, best_child in zip(indices, candidates.tolist(), best_children.tolist()):
            count = _count_emitted(examples[index], unfinished[index], candidate_ids, best_child)
            anchors[index] = _next_anchor(examples[index], unfinished[index] + count)
            counts.append(count)
        yield counts


def _next_anchor(example: Example, start: int) -> int | None:
    """Return the first position from `start` on that can be an anchor, or None if there is none."""
    positions = example.anchor_positions()
    later = positions[positions >= start]
    return int(later[0]) if len(later) else None


def _count_emitted(example: Example, anchor: int, candidates: list[list[int]], best_child: list[list[int]]) -> int:
    """Count the chain's drafts that match the answer, plus the bonus token, and stop at the end of the answer.

    `best_child[depth][i]` is the index of the likeliest candidate at `depth` when its parent is candidate `i`.
    """
    candidate_index = 0
    count = 1
    for token_ids, best in zip(candidates, best_child):
        candidate_index = best[candidate_index]
        position = anchor + count
        answer_continues = example.answer[position + 1 : position + 2].any()
        if token_ids[candidate_index] != example.tokens[position] or not answer_continues:
            break
        count += 1
    return count
