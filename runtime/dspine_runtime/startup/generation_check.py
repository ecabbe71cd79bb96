"""One short generation through every captured graph, compared with the target's references."""

import logging
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.operator import OPERATORS, references_only
from dspine_plugins.pack import PADDING_REQ_INDEX
from dspine_plugins.sample import SamplingMetadata
from dspine_runtime.core.round_shapes import RoundShape, SamplerMode
from dspine_runtime.core.scheduler_output import PrefillChunk, StepOutput
from dspine_runtime.executor.cuda_graphs import Shape
from dspine_runtime.executor.model_runner import ModelRunner
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.layers.attention_metadata import prefill_metadata
from dspine_runtime.utils.device import upload
from dspine_runtime.utils.errors import BuildError

from .comparison import first_line_of
from .dummy_batch import DummyBatch
from .results import Check

_REQ_INDEX = 1
_PROMPT_TOKENS = 24
_TREE_NODES = 4  # Small trees keep the generation short.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.1}
"""How far a token's logit may be below the best, as a share of how far the best is above the mean."""

log = logging.getLogger(__name__)


def check_generation(runner: ModelRunner) -> Check:
    """If the tokens are wrong, give up the graphs, and then the kernels too. Raises BuildError if nothing helps."""
    graphs = runner.graphs
    assert graphs is not None
    shapes = sorted(graphs.shapes, key=lambda shape: isinstance(shape, RoundShape))  # Prefill comes first.
    first_problem = runner.do(partial(_find_problem, runner, shapes))
    if not first_problem:
        return Check("generation", "passed", "its greedy tokens are the references' own")

    graphs.disable(first_problem)
    problem = runner.do(partial(_find_problem, runner, shapes))
    if not problem:
        log.warning("running without CUDA graphs, which is slower: with them, %s", first_problem)
        return Check("generation", "fallback", f"it is right only without CUDA graphs: {first_problem}")

    working = [operator for operator in OPERATORS.values() if not operator.fallback]
    for operator in working:
        operator.fallback = f"a generation on the kernels was wrong: {problem}"
    if last_problem := runner.do(partial(_find_problem, runner, shapes)):
        for operator in working:
            operator.fallback = None
        raise BuildError(
            f"a test generation on {runner.executor.state.device} fails even in plain PyTorch: {last_problem}"
        )
    log.warning("PyTorch runs every operator in place of its kernel, which is far slower: with them, %s", problem)
    return Check("generation", "fallback", f"it is right only in plain PyTorch: {problem}")


def _find_problem(runner: ModelRunner, shapes: list[Shape]) -> str | None:
    try:
        with DummyBatch(runner.executor, [_PROMPT_TOKENS]) as batch:
            return _generate_and_compare(runner, batch, shapes)
    except Exception as error:
        return first_line_of(error)


def _generate_and_compare(runner: ModelRunner, batch: DummyBatch, shapes: list[Shape]) -> str | None:
    executor = runner.executor
    state = executor.state
    cached = batch.contexts[0]
    allowance = batch.capacities[0] - 1 - cached
    executor.cache.start(_REQ_INDEX, snapshot=None)
    for start in range(0, cached, executor.limits.max_num_tokens):
        end = min(start + executor.limits.max_num_tokens, cached)
        runner.run_prefill([PrefillChunk(_REQ_INDEX, start, end, is_last=False)], SamplerMode.GREEDY)
    state.stop_mask[_REQ_INDEX].zero_()
    state.max_tree_sizes[_REQ_INDEX].fill_(_TREE_NODES)
    state.sampling_metadata[_REQ_INDEX] = upload(SamplingMetadata(), state.device, np.float32)
    state.bias[_REQ_INDEX].zero_()
    prompt = state.tokens[_REQ_INDEX, : cached + 1].tolist()

    output: list[int] = []
    stopped = False
    for shape in shapes:
        if len(output) >= allowance or stopped:
            break
        step_output = _step(runner, shape, cached + len(output))
        output += step_output.tokens
        stopped = step_output.failed or not step_output.tokens
    if not all(0 <= token < executor.target.config.vocabulary for token in output):
        return "a token lies outside the vocabulary"

    logits = _reference_logits(executor, prompt + output)[cached:]
    if stopped and logits[-1].isfinite().all():
        return f"it stopped after {len(output)} tokens"
    return _first_wrong_token(logits[:-1], output, _TOLERANCE[executor.target.embedding.dtype])


def _step(runner: ModelRunner, shape: Shape, position: int) -> StepOutput:
    """Advance the request from its last token, which is at `position`. A prefill graph takes that token as a chunk."""
    assert runner.graphs is not None
    if isinstance(shape, RoundShape):
        # The request takes the last place, which is the one that a graph for too few requests would miss.
        matrix = runner.run_round([*[PADDING_REQ_INDEX] * (shape.requests - 1), _REQ_INDEX], shape)[-1:]
        output_layout = runner.executor.output_layout(shape.nodes, shape.sampler_mode)
    else:
        matrix = runner.graphs.run_prefill([PrefillChunk(_REQ_INDEX, position, position + 1, is_last=True)], shape)[:1]
        output_layout = runner.executor.output_layout(1, SamplerMode.SAMPLED)
    step_outputs, _ = output_layout.read(matrix.cpu().numpy())
    return step_outputs[0]


def _reference_logits(executor: RoundExecutor, tokens: list[int]) -> Tensor:
    """The logits after each token, from one pass that reads nothing of what the generation cached."""
    to_device = partial(upload, device=executor.state.device)
    req_indices = to_device([_REQ_INDEX])
    attn_metadata = prefill_metadata(executor.state.page_table[req_indices], [0], [len(tokens)])
    executor.cache.start(_REQ_INDEX, snapshot=None)
    caches, _ = executor.cache.by_layer(req_indices, attn_metadata.positions, nodes=1)
    with references_only():
        hidden, _ = executor.target(to_device(tokens), attn_metadata, caches, ())
        return executor.target.head(hidden)


def _first_wrong_token(logits: Tensor, output: list[int], tolerance: float) -> str | None:
    best = logits.amax(1).float()
    chosen = logits.gather(1, upload(output, logits.device, np.int64)[:, None])[:, 0].float()
    wrong = best - chosen > tolerance * (best - logits.mean(1, dtype=torch.float32))
    places = wrong.nonzero().flatten().tolist()
    return f"token {places[0] + 1} of {len(output)} is not the references' choice" if places else None
