"""DSpark: a Markov head corrects each position's logits for its parent, and a confidence head predicts acceptance."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dspine_plugins.top_k import top_k
from dspine_plugins.transition import predecessors
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.config.drafters.dspark import CHILD_TABLE, CONFIDENCE, HEADS, MARKOV, PARENT_TABLE, DSparkConfig
from dspine_runtime.layers.linear import Linear, frozen
from dspine_runtime.layers.weight_loader import Reader

from .block import Block, Tables, score_tokens
from .dflash import DFlashGraph


class DSparkGraph(DFlashGraph):
    """DFlash's layers, with whichever of the Markov head and the confidence head the config has."""

    config: DSparkConfig

    def __init__(self, config: DSparkConfig, read: Reader) -> None:
        super().__init__(config, read)
        projection = HEADS[config.head]
        if projection:
            self.project = Linear(read(f"{MARKOV}{projection}.weight"), read(f"{MARKOV}{projection}.bias"))
        if config.confidence:
            self.confidence_weight = frozen(read(f"{CONFIDENCE}weight")[0])
            self.confidence_bias = frozen(read(f"{CONFIDENCE}bias"))
            self.outputs.append("confidence")

    @staticmethod
    def read_tables(config: BlockConfig, read: Reader, head: Tensor) -> Sequence[Tensor]:
        return (read(PARENT_TABLE), read(CHILD_TABLE)) if config.table_widths else ()

    def draft(self, block: Block, anchors: Tensor, tables: Tables) -> tuple[Tensor, ...]:
        config = self.config
        hidden = self.run_layers(block)[0]
        if config.rank:
            candidates, transitions = self._follow_greedy_chain(hidden, anchors, tables)
        else:
            candidates, transitions = self.unconditioned(hidden, tables)
        if not config.confidence:
            return candidates, transitions
        codes = F.embedding(predecessors(anchors, candidates), tables.family[0]) if config.rank else None
        confidence = self.confidence(hidden[:, :, None], codes)
        return candidates, transitions, confidence.expand_as(candidates).contiguous()

    def message(self, codes: Tensor, hidden: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the Markov head to the parents' `codes` [..., parents, rank]. Returns their messages and next states.

        `hidden` and `state` are [..., 1, width]. Only the rnn head uses the state, which starts at zero.
        """
        if self.config.head == "vanilla":
            return codes, codes
        hidden = hidden.expand(*codes.shape[:-1], -1)
        if self.config.head == "gated":
            return codes * self.project(torch.cat((hidden, codes), -1)).sigmoid(), codes
        gate, update, output = self.project(torch.cat((state.expand_as(codes), codes, hidden), -1)).chunk(3, -1)
        kept = gate.sigmoid()
        return output.tanh(), kept * state + (1 - kept) * update.tanh()

    def confidence(self, hidden: Tensor, codes: Tensor | None) -> Tensor:
        """Return the logit of the probability that a position's draft is accepted, given that its parent is."""
        width = hidden.shape[-1]
        logits = (hidden.float() * self.confidence_weight[:width]).sum(-1) + self.confidence_bias
        if codes is None or len(self.confidence_weight) == width:
            return logits
        return logits + (codes.float() * self.confidence_weight[width:]).sum(-1)

    def _follow_greedy_chain(self, hidden: Tensor, anchors: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        """Follow the paper's greedy chain over the whole vocabulary, and score the alternatives at each step.

        A token is a candidate if it ranks high either after the chain's token or with no correction. The second kind
        serves the other parents. For every parent, the rnn head starts from the chain's state.
        """
        parent_table, child_table = tables.family
        k = self.config.candidates
        logits = tables.search.multiply(hidden)
        logits = logits - logits.amax(-1, keepdim=True)
        codes = F.embedding(anchors[:, None], parent_table).expand(-1, k, -1)
        state = torch.zeros_like(codes[:, :1])
        request_offsets = k * torch.arange(anchors.shape[0], device=anchors.device)
        chain = request_offsets  # The index of the chain's candidate for each request, among all requests' candidates.
        candidates = []
        transitions = []
        for step in range(self.config.depth):
            step_hidden = hidden[:, step, None]
            messages, states = self.message(codes, step_hidden, state)
            corrected = logits[:, step] + F.linear(_take_candidates(messages, chain), child_table)
            rows = top_k(torch.maximum(corrected - corrected.amax(-1, keepdim=True), logits[:, step]), k=k)
            table = score_tokens(step_hidden, rows, tables.head) + score_tokens(messages, rows, child_table)
            ids = tables.tokens_of(rows)
            candidates.append(ids)
            transitions.append(table)
            codes = F.embedding(ids, parent_table)
            state = _take_candidates(states, chain)[:, None]
            chain = request_offsets + _take_candidates(table, chain).argmax(-1)
        return torch.stack(candidates, 1), torch.stack(transitions, 1)


def _take_candidates(x: Tensor, flat_indices: Tensor) -> Tensor:
    """Pick one candidate for each request, from [requests, k, width] to [requests, width].

    This is an embedding look-up because Torch-TensorRT converts `gather` only where no size is dynamic.
    """
    return F.embedding(flat_indices, x.flatten(0, 1))
