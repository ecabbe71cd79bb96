"""The first stage: adding to the corpus until it has its tokens or has had its time."""

import contextlib
import math
import time

from dspine_runtime.memory import fit_cache
from dspine_runtime.models.target import Target

from .corpus import Corpus, ShardWriter
from .display import progress_bar
from .examples import Encoder, OwnExamples
from .ranks import Ranks
from .recipe import WRITING_SHARE, Recipe
from .report import Report
from .run import Run
from .states import state_layers
from .storage import clear_partials, locked
from .writing import Writer, plan_jobs

_FEWEST_CONVERSATIONS = 8


def gather(recipe: Recipe, ranks: Ranks, run: Run, target: Target, encoder: Encoder, own: OwnExamples) -> Report:
    """All ranks go by the leader's list of the shards, since a shared file system may show others an older one."""
    with locked(run.corpus) if ranks.leads else contextlib.nullcontext():
        before = Corpus(run.corpus, ranks.share(Corpus.list_shards(run.corpus)))
        if ranks.leads:
            clear_partials(run.corpus)
            if run.recall("inherited_seconds") is None:
                run.remember("inherited_seconds", before.seconds)
        started = time.monotonic() - (before.seconds - ranks.share(run.recall("inherited_seconds"))) / ranks.size
        _write_share(recipe, ranks, run, target, encoder, own, before)
        ranks.wait()
        corpus = Corpus(run.corpus, ranks.share(Corpus.list_shards(run.corpus)))
    counts = corpus.count_tokens(target.config.vocabulary)[: len(encoder.tokenizer)]
    config, seconds = recipe.config_values(mask_token=int(counts.argmin())), ranks.mean(time.monotonic() - started)
    return Report(config, [*corpus.shards], len(corpus), int(corpus.answered.sum()), seconds)


def _write_share(
    recipe: Recipe, ranks: Ranks, run: Run, target: Target, encoder: Encoder, own: OwnExamples, before: Corpus
) -> None:
    """Each rank takes its own jobs, and counts on the others to write as much."""
    options, started = recipe.options, time.monotonic() - before.seconds / ranks.size
    tokens, written, done = recipe.tokens / ranks.size, before.answered.sum() / ranks.size, set(before.jobs.tolist())
    seconds = math.inf if options.tokens else WRITING_SHARE * (options.seconds or math.inf)

    def enough(under_way: int) -> bool:
        share = max((written + under_way) / tokens, (time.monotonic() - started) / seconds)
        update(min(share, 1), f"{(written + under_way) * ranks.size:,.0f} answer tokens")
        return share >= 1 and len(done) >= _FEWEST_CONVERSATIONS

    with progress_bar("Writing", shown=ranks.leads) as update:
        if enough(0):
            return
        sizes, weights = recipe.engine_sizes(tokens - written), [target.embedding, *target.parameters()]
        limits = fit_cache(sizes, [target.config], weights, sizes["max_batch_size"])
        layers = () if recipe.on_gpu else state_layers(recipe.outline, target.config)
        jobs = plan_jobs(own, options.own_share or 0.5, lambda job: job % ranks.size == ranks.rank and job not in done)
        with contextlib.closing(ShardWriter(run.corpus, layers)) as shards:
            for entry in Writer(target, limits, encoder, recipe.style, layers).write(jobs, enough):
                shards.add(entry)
                done.add(entry.job)
                written += entry.example.answer.sum()
