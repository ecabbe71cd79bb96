"""Targets and drafters whose every answer is known, to run through the real engine."""

from types import SimpleNamespace

import torch

from dspine_runtime.core.limits import Limits
from dspine_runtime.core.request import Request
from dspine_runtime.core.round_shapes import RoundShapes
from dspine_runtime.engine.core import EngineCore
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.planner.policy import Planner
from dspine_runtime.sampling_params import SamplingParams
from dspine_runtime.spec_decode.drafter import Tree

DRAFTS = 3


class TableTarget:
    """Its logits are the row of `table` for the last token."""

    def __init__(self, table):
        self.embedding, self.head = table.float(), lambda hidden: hidden
        self.config = SimpleNamespace(vocabulary=len(table), cached_layers=1, gdn=None, kv_slot_shape=(2, 1, 2))

    def __call__(self, tokens, attn_metadata, kv_caches, target_layer_ids):
        kv_caches[0].flatten(0, 1)[attn_metadata.slot_mapping] = 0  # Out of range, this raises.
        return self.embedding[tokens], [tokens[:, None].float() for _ in target_layer_ids]


def counter(vocabulary=32):
    """Its best token is the last one plus 1."""
    return TableTarget(20 * torch.eye(vocabulary).roll(1, 1))


def fixed(logits):
    return TableTarget(torch.as_tensor(logits).expand(len(logits), -1))


class ScriptedDrafter:
    """Proposes the chain that `script` gives for a request's tokens so far."""

    target_layer_ids, calibration, kv_caches = (0,), None, None

    def __init__(self, script, depth=DRAFTS):
        self.script, self.depth = script, depth

    def update_context(self, state, seen):
        pass

    def propose(self, state, batch, useful_depth):
        nodes = self.depth + 1
        histories = [
            state.tokens[req_index, : length + 1].tolist()
            for req_index, length in zip(batch.req_indices, batch.context_lens)
        ]
        tokens = torch.tensor(
            [[history[-1], *self.script(history)][:nodes] for history in histories], dtype=torch.int32
        )
        parents = (torch.arange(nodes, dtype=torch.int32) - 1).clamp(min=0).expand_as(tokens)
        return Tree(tokens, parents, -0.1 * torch.arange(nodes).expand_as(tokens))


def counting(history):
    """Always right about `counter`."""
    return [(history[-1] + step) % 32 for step in range(1, DRAFTS + 1)]


def right_for(count, sequence, vocabulary):
    """Knows `sequence`, and spoils every draft after the first `count`."""

    def script(history):
        future = [*sequence[len(history) :], *[0] * DRAFTS][:DRAFTS]
        return [token if step < count else (token + 1) % vocabulary for step, token in enumerate(future)]

    return script


def planning(costs):
    """The `draft_policy` of an engine whose rounds have these costs."""
    return costs and (lambda runner: Planner(runner.shapes, costs, padded=runner.graphs is not None))


def make_engine(target, script=None, *, execution=None, clock=float, costs=None, **limits):
    sizes = {"max_batch_size": 4, "max_seq_len": 256, "max_num_tokens": 64, "kv_cache_tokens": 1024, "page_size": 4}
    executor = RoundExecutor(target, script and ScriptedDrafter(script), Limits(**sizes | limits))
    shapes = RoundShapes(DRAFTS + 1 if script else 1, adaptive=costs is not None)
    return EngineCore(executor, shapes, execution, draft_policy=planning(costs), clock=clock)


def submit(engine, prompt=(1,), *, eos=(), decode=None, index=0, grammar=None, **params):
    decode = decode or (lambda tokens: "".join(f"{token} " for token in tokens))
    capacity = engine.limits.capacity
    request = Request(
        list(prompt),
        SamplingParams(**params),
        index=index,
        end_tokens=eos,
        capacity=capacity,
        decode=decode,
        grammar=grammar,
    )
    engine.add(request)
    return request


def drain(engine, most_steps=20_000):
    for _ in range(most_steps):
        if not engine.busy:
            assert_all_returned(engine)
            return
        engine.step()
    raise AssertionError("the engine never finished")


def run(engine, *arguments, **options):
    request = submit(engine, *arguments, **options)
    drain(engine)
    return request


def outcome(request):
    return request.tokens, request.progress.finish_reason


def text(request):
    return "".join(segment.text for segment in request.text.segments)


def assert_all_returned(engine):
    scheduler, limits = engine.scheduler, engine.limits
    assert sorted([*scheduler.kv_cache.page_pool.free, *scheduler.kv_cache.page_pool.idle]) == list(
        range(1, limits.pages + 1)
    )
    assert sorted(scheduler.free_req_indices) == list(range(1, limits.max_batch_size + 1))
