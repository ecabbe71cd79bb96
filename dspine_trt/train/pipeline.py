"""`dspine train`: check everything, write a corpus, train on it, and save the drafter."""

import contextlib
import math
import time
from dataclasses import asdict
from pathlib import Path

from dspine_runtime.checkpoints.dspine import DSpineConfig
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.checkpoints.settings import Settings
from dspine_runtime.loading import load_target
from dspine_runtime.memory import fit_cache
from dspine_runtime.models.target import Target
from dspine_runtime.options import Options, settle
from dspine_runtime.text.tokenizer import Tokenizer

from .corpus import Corpus, ShardWriter
from .display import progress_bar
from .examples import Encoder, OwnExamples
from .options import TrainOptions
from .ranks import Ranks
from .recipe import WRITING_SHARE, Recipe
from .report import Point, Report
from .run import Run, Saved
from .schedule import Duty, Pace
from .states import state_layers
from .storage import locked
from .trainer import Trainer
from .writing import Writer, plan_jobs

_CHECKPOINT_SECONDS = 60
_MOST_FAILURES = 10


def train(options: TrainOptions, ranks: Ranks) -> Report:
    checkpoints = _open(options)
    recipe = Recipe(options, checkpoints, ranks.device)
    encoder = Encoder(Tokenizer(checkpoints.target.files.folder), checkpoints.target.end_tokens, recipe.max_seq_len)
    encoder.check_template(options.thinking)
    files = ([Path(name) for name in names] for names in (options.prompts, options.conversations))
    with contextlib.closing(OwnExamples(encoder, next(files), next(files), options.thinking)) as own:
        if options.own_share == 1 and not own.varied:
            raise ValueError("own_share 1 needs at least 2 different prompts, since some are held out")
        run = Run(Path(options.output).expanduser(), Path(options.corpus).expanduser() if options.corpus else None)
        checkpoints.check_weights()
        identity = recipe.identity(own.digest if len(own) else None)
        run.check(*identity)
        with run.held(ranks, *identity):
            if not (finished := run.recall("report")):
                engine = settle(
                    checkpoints,
                    device=ranks.device,
                    dtype=recipe.dtype,
                    speculation="off",
                    max_seq_len=recipe.max_seq_len,
                )
                target, saved = load_target(checkpoints, engine), run.load()
                report = (
                    Report(**saved.notes) if saved else _write_corpus(recipe, ranks, run, target, engine, encoder, own)
                )
                _fit(recipe, ranks, run, target, report, saved)
            ranks.wait()
            if ranks.leads:
                run.tidy()
    return Report(**finished) if finished else report


def _open(options: TrainOptions) -> Checkpoints:
    checkpoints = Checkpoints.open(options.target, options.init)
    if checkpoints.bundle:
        raise ValueError(
            f"target {options.target} is a bundle; name the model in it, {Path(options.target) / 'target'}"
        )
    return checkpoints


def _write_corpus(
    recipe: Recipe, ranks: Ranks, run: Run, target: Target, engine: Options, encoder: Encoder, own: OwnExamples
) -> Report:
    """Add to the corpus until it has its tokens or has had its time. Each rank writes a share, on its own."""
    options = recipe.options
    with locked(run.corpus) if ranks.leads else contextlib.nullcontext():
        before = Corpus(run.corpus)
        if (inherited := run.recall("inherited_seconds")) is None and ranks.leads:
            run.remember("inherited_seconds", before.seconds)
        spent = (before.seconds - (before.seconds if inherited is None else inherited)) / ranks.size
        ranks.wait()
        tokens, have = recipe.tokens / ranks.size, before.answered.sum() / ranks.size
        seconds = math.inf if options.tokens else WRITING_SHARE * (options.seconds or math.inf)
        started, written = time.monotonic(), 0
        if have < tokens and before.seconds / ranks.size < seconds:
            sizes = engine.sizes | {"max_batch_size": recipe.writers(tokens - have)}
            limits = fit_cache(
                sizes, [target.config], [target.embedding, *target.parameters()], sizes["max_batch_size"]
            )
            layers = () if recipe.on_gpu else state_layers(recipe.outline, target.config)
            writer, done = Writer(target, limits, encoder, recipe.style, layers), set(before.jobs.tolist())
            jobs = plan_jobs(
                own, options.own_share or 0.5, lambda job: job % ranks.size == ranks.rank and job not in done
            )

            def enough(under_way: int) -> bool:
                count, elapsed = have + written + under_way, before.seconds / ranks.size + time.monotonic() - started
                share = max(count / tokens, elapsed / seconds)
                update(min(share, 1), f"{count * ranks.size:,.0f} answer tokens")
                return share >= 1 and len(done) >= 8

            shards = ShardWriter(run.corpus, layers)
            with progress_bar("Writing", shown=ranks.leads) as update, contextlib.closing(shards):
                for entry in writer.write(jobs, enough):
                    shards.add(entry)
                    done.add(entry.job)
                    written += entry.example.answer.sum()
        spent = ranks.mean(spent + time.monotonic() - started)
        corpus = Corpus(run.corpus)
        ranks.wait()
    counts = corpus.count_tokens(target.config.vocabulary)[: len(encoder.tokenizer)]
    config = recipe.config_values(mask_token=int(counts.argmin()))
    return Report(config, [*corpus.shards], len(corpus), int(corpus.answered.sum()), spent)


def _fit(recipe: Recipe, ranks: Ranks, run: Run, target: Target, report: Report, saved: Saved | None) -> None:
    """Train until `report` says that the run is over, and save the drafter."""
    started, config = time.monotonic() - report.seconds, DSpineConfig.read(Settings(report.config, ""))
    trainer = Trainer(recipe, ranks, target, Corpus(run.corpus, report.shards), config, saved.tensors if saved else {})
    allowed = recipe.options.seconds or math.inf
    pace = Pace(trainer.steps, max(allowed - report.writing_seconds, allowed / 4))
    report.held_out, failures, measuring, saving = len(trainer.held_out), 0, Duty(0), Duty(_CHECKPOINT_SECONDS)

    def measure() -> None:
        report.curve.append(Point(report.step, report.seconds, trainer.evaluate()))

    if recipe.options.init and not report.curve and ranks.leads:
        measure()
    with progress_bar("Training", shown=ranks.leads) as update:
        while report.progress < 1:
            began, tenth = time.monotonic(), int(10 * report.progress)
            failures = 0 if trainer.step(report.batches, report.progress) else failures + 1
            if failures == _MOST_FAILURES:
                raise ValueError(f"training diverged at step {report.step}; use a lower learning_rate")
            report.step, report.batches = report.step + 1, report.batches + ranks.size
            report.seconds = time.monotonic() - started
            progress = ranks.mean(pace.advance(report.progress, time.monotonic() - began, report.seconds))
            report.progress = 1.0 if progress > 1 - 1e-9 else progress
            if ranks.leads and report.progress < 1:
                if int(10 * report.progress) > tenth:
                    measuring.do_if_due(measure)
                saving.do_if_due(lambda: run.save(Saved(trainer.state(), asdict(report))))
            held_out = f", held-out acceptance {report.curve[-1].acceptance:.2f}" if report.curve else ""
            update(report.progress, f"step {report.step:,}{held_out}")
    if ranks.leads:
        measure()
        run.finish(report.config, trainer.weights.official(), report.card(recipe.options, config), asdict(report))
