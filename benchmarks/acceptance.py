"""Measures the default pair's acceptance length with chains, trees, n-gram drafts and the int8 drafter.

    python benchmarks/acceptance.py PROMPTS.jsonl [MORE.jsonl ...]

Each figure starts from a fresh engine, so calibration has learned only from the prompts that it is measured on.
"""

import re
import sys
from pathlib import Path

import torch
from rewrite import REWRITE, SOURCE

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.core.request import Request
from dspine_runtime.executor.round import PackedTokens
from dspine_runtime.loader.load import load_engine
from dspine_runtime.loader.resolve import resolve_config
from dspine_trt import LLM, SamplingParams
from dspine_trt.defaults import DRAFTER, TARGET
from dspine_trt.statistics import Speculation
from dspine_trt.tools.prompts import Conversation, read_prompts

NUM_PROMPTS = 40
MAX_TOKENS = 128
BATCH_SIZE = 4
MAX_SEQ_LEN = 8192
CHAIN = {"speculation": "chain"}
TREE = {"speculation": "tree", "max_draft_tokens": 63}
NON_ENGLISH_PROMPTS = (
    "Explique en français pourquoi le ciel est bleu.",
    "Écris une courte lettre à un ami pour l'inviter à dîner.",
    "Erkläre auf Deutsch, wie man einen Apfelkuchen backt.",
    "Schreibe eine kurze Geschichte über einen Hund.",
    "Describe en español tu ciudad favorita.",
    "¿Cuáles son las ventajas de aprender otro idioma?",
    "Scrivi in italiano una ricetta per la pasta al pomodoro.",
    "Escreva em português um parágrafo sobre o mar.",
    "Расскажи по-русски, почему идёт дождь.",
    "请用中文介绍一下长城。",
    "日本語で自己紹介をしてください。",
    "Schrijf in het Nederlands een gedicht over de herfst.",
)


def acceptance_length(conversations: list[Conversation], temperature: float = 0, **options: object) -> float:
    """Return the mean tokens per round of an `LLM` with these options."""
    params = [
        SamplingParams(max_tokens=MAX_TOKENS, temperature=temperature, seed=seed) for seed in range(len(conversations))
    ]
    with LLM(device="cpu", max_batch_size=BATCH_SIZE, **options) as llm:
        results = llm.chat(conversations, params)
    return Speculation([round_ for result in results for round_ in result.speculation.rounds]).acceptance_length


@torch.inference_mode()
def rejection_sampling_length(conversations: list[Conversation]) -> float:
    """Return the acceptance length that rejection sampling, the DSpine authors' rule, would have at temperature 1.

    That rule draws a chain from the drafter's distribution q, and accepts each token with probability min(1, p / q).
    The engine does not implement it, so this decodes without speculation and records p and q at every position.
    """
    with LLM(device="cpu", speculation="off") as llm:
        prompts = [llm.encode_chat(messages) for messages in conversations]
    pair = Checkpoints.open(TARGET, DRAFTER)
    engine, _ = load_engine(pair, resolve_config(pair, device="cpu", speculation="chain", max_batch_size=len(prompts)))
    drafts: dict[Request, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for seed, prompt in enumerate(prompts):
        params = SamplingParams(max_tokens=MAX_TOKENS, temperature=1, seed=seed, logprobs=0, speculation=False)
        request = Request(prompt, params, index=0, end_tokens=pair.target.end_tokens, capacity=MAX_SEQ_LEN, decode=str)
        engine.add(request)
        drafts[request] = []
    while engine.busy:
        decoding = engine.scheduler.decoding()
        if decoding:
            req_indices = torch.tensor([running.req_index for running in decoding], dtype=torch.int32)
            batch = engine.executor.state.gather(req_indices)
            engine.executor.drafter.catch_up()
            candidates, transitions, *_ = engine.executor.drafter.block.draft(
                batch.anchors, batch.context_lens, batch.page_table
            )
            for index, running in enumerate(decoding):
                drafts[running.request].append((candidates[index], transitions[index]))
        engine.step()

    num_tokens = sum(len(request.tokens) - 1 for request in drafts)
    num_rounds = sum(expected_rounds(request, request_drafts) for request, request_drafts in drafts.items())
    return num_tokens / num_rounds


def expected_rounds(request: Request, drafts: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """Return the expected number of rounds in which rejection sampling would have produced the request's output.

    `drafts[i]` holds the drafter's candidates and transition table when output token i is the anchor. Given that an
    output token is x, it was an accepted draft with probability min(1, q(x) / p(x)), so the expectation is exact.
    """
    rounds_after = [0.0] * (len(request.tokens) + 1)  # Item i counts the rounds that remain once token i is the anchor.
    for anchor in reversed(range(len(request.tokens) - 1)):
        candidates, transitions = drafts[anchor]
        rounds_after[anchor] = 1.0
        reach_prob = 1.0
        parent_index = 0
        for depth, (token, logprob, _) in enumerate(request.logprobs[anchor + 1 : anchor + 2 + len(candidates)]):
            candidate_ids = candidates[depth].tolist() if depth < len(candidates) else []
            accept_prob = 0.0
            if token in candidate_ids:
                child_index = candidate_ids.index(token)
                draft_logprob = transitions[depth, parent_index].log_softmax(0)[child_index]
                accept_prob = min(1.0, float((draft_logprob - logprob).exp()))
                parent_index = child_index
            rounds_after[anchor] += reach_prob * (1 - accept_prob) * rounds_after[anchor + 1 + depth]
            reach_prob *= accept_prob
    return rounds_after[0]


@torch.inference_mode()
def rewrite_length(**options: object) -> float:
    """Return the acceptance length when the target rewrites a 100-line file with one variable renamed.

    So small a target would copy the old name, so its logits are overwritten to force the correct answer.
    """
    pair = Checkpoints.open(TARGET, DRAFTER)
    tokenizer = pair.target.tokenizer
    prompt = tokenizer.encode_chat([{"role": "user", "content": REWRITE}], {}, MAX_SEQ_LEN)
    answer = tokenizer.encode("```python\n" + re.sub(r"\btask\b", "entry", SOURCE), MAX_SEQ_LEN)
    next_token_at = torch.tensor(prompt[1:] + answer + [0] * 128)  # The zeros serve drafts that pass the answer's end.

    engine, _ = load_engine(pair, resolve_config(pair, device="cpu", **options))
    accept = engine.executor.accept

    def accept_forced(logits: torch.Tensor, packed: PackedTokens, *args: object) -> object:
        forced_logits = logits.scatter(1, next_token_at[packed.positions, None], 1000)
        return accept(forced_logits, packed, *args)

    engine.executor.accept = accept_forced
    params = SamplingParams(max_tokens=len(answer))
    request = Request(prompt, params, index=0, end_tokens=(), capacity=MAX_SEQ_LEN, decode=tokenizer.decode)
    engine.add(request)
    while engine.busy:
        engine.step()
    assert request.tokens == answer
    return Speculation(request.rounds).acceptance_length


def compare_precisions(name: str, prompts: list[Conversation]) -> float:
    """Print a greedy chain's acceptance length with and without int8, and return the length without it."""
    full = acceptance_length(prompts, **CHAIN, draft_precision="full")
    int8 = acceptance_length(prompts, **CHAIN, draft_precision="int8")
    print(f"{name}: chain {full:.3f}, with the int8 drafter {int8:.3f} ({int8 / full - 1:+.1%})", flush=True)
    return full


def compare_trees(prompts: list[Conversation], greedy_chain: float) -> None:
    chains = {0: greedy_chain, 1: acceptance_length(prompts, temperature=1, **CHAIN)}
    for temperature, chain in chains.items():
        tree = acceptance_length(prompts, temperature, **TREE, copy_drafts=False)
        print(
            f"  temperature {temperature}: chain {chain:.3f}, tree of 63 {tree:.3f} ({tree / chain:.3f}x)", flush=True
        )
    rejection = rejection_sampling_length(prompts)
    small_tree = acceptance_length(prompts, temperature=1, speculation="tree", max_draft_tokens=7, copy_drafts=False)
    print(f"  temperature 1: rejection sampling {rejection:.3f}, tree of 7 {small_tree:.3f}", flush=True)
    print(f"  temperature 0: tree of 63 with n-gram drafts {acceptance_length(prompts, **TREE):.3f}", flush=True)


def main(files: list[Path]) -> None:
    chain = rewrite_length(**CHAIN)
    tree = rewrite_length(**TREE)
    print(f"rewrite: chain {chain:.2f}, tree of 63 with n-gram drafts {tree:.2f}", flush=True)
    for file in files:
        prompts = read_prompts(file)[:NUM_PROMPTS]
        greedy_chain = compare_precisions(file.stem, prompts)
        compare_trees(prompts, greedy_chain)
    compare_precisions("not English", [[{"role": "user", "content": text}] for text in NON_ENGLISH_PROMPTS])


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
