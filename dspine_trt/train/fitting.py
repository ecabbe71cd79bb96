"""The second stage: steps, with checkpoints and held-out measures between them, and at the end the drafter."""

import math
import time
from dataclasses import asdict

from torch import Tensor

from dspine_runtime.checkpoints.drafter import read_block_config
from dspine_runtime.checkpoints.settings import Settings
from dspine_runtime.models.target import Target

from .corpus import Corpus
from .display import progress_bar
from .ranks import Ranks
from .recipe import Recipe
from .report import Point, Report
from .run import Run, Saved
from .schedule import Duty, Pace
from .trainer import Trainer

_CHECKPOINT_SECONDS = 60
_MOST_FAILURES = 10


def fit(recipe: Recipe, ranks: Ranks, run: Run, target: Target, report: Report, saved: dict[str, Tensor]) -> None:
    """Goes on from where `report` and `saved` stand, and keeps `report` up to date."""
    started, config = time.monotonic() - report.seconds, read_block_config(Settings(report.config, ""))
    trainer = Trainer(recipe, ranks, target, Corpus(run.corpus, report.shards), config, saved)
    allowed = recipe.options.seconds or math.inf
    pace = Pace(trainer.steps, max(allowed - report.writing_seconds, allowed / 4))
    report.held_out, failures, measuring, saving = len(trainer.held_out), 0, Duty(0), Duty(_CHECKPOINT_SECONDS)

    def measure() -> None:
        report.curve.append(Point(report.step, report.seconds, trainer.evaluate()))

    if recipe.options.init and not report.curve and ranks.leads:
        measure()
    with progress_bar("Training", shown=ranks.leads) as update:
        update(report.progress, "preparing")
        trainer.compile(report.progress)
        while report.progress < 1:
            began, tenth = time.monotonic(), int(10 * report.progress)
            failures = 0 if trainer.step(report.batches, report.progress) else failures + 1
            if failures == _MOST_FAILURES:
                raise ValueError(f"training diverged at step {report.step}; use a lower learning_rate")
            report.step, report.batches = report.step + 1, report.batches + trainer.batches_a_step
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
        run.finish(report.config, trainer.checkpoint(), report.card(recipe.options, config), asdict(report))
