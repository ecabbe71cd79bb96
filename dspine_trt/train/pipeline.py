"""`dspine train` from top to bottom: check the inputs, generate a corpus, train on it, and save the drafter."""

import contextlib
from dataclasses import replace
from pathlib import Path

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.loader.load import load_target
from dspine_runtime.loader.resolve import resolve_config
from dspine_trt.defaults import find_drafter

from .budget import TimeBudget
from .data.build_corpus import build_corpus
from .data.corpus import Corpus
from .data.examples import Encoder, UserExamples
from .hyperparameters import Hyperparameters
from .loop import TrainingLoop
from .options import TrainOptions
from .ranks import Ranks
from .report import Report
from .run_folder import RunFolder


def train(options: TrainOptions, ranks: Ranks) -> Report:
    """Start or resume a run. If the output folder holds a finished run, only return that run's report."""
    checkpoints = Checkpoints.open(
        options.target,
        find_drafter(options.init),
        revision=options.revision,
        adapter=options.adapter,
        chat_template=options.chat_template,
    )
    if checkpoints.bundle:
        adapter = f", and its adapter, {checkpoints.adapter.folder}" if checkpoints.adapter else ""
        raise ValueError(f"target is a bundle; name the model in it, {checkpoints.target.files.folder}{adapter}")
    hparams = Hyperparameters(options, checkpoints, ranks.device)
    hparams.check()
    encoder = Encoder(checkpoints.target.tokenizer, checkpoints.target.end_tokens, hparams.max_seq_len)
    encoder.check_template(options.thinking)
    user_examples = UserExamples(encoder, options.prompts, options.conversations, options.thinking)
    with contextlib.closing(user_examples):
        if options.own_share == 1 and not user_examples.has_two_prompts:
            raise ValueError("own_share 1 needs at least 2 different prompts, since some are kept for validation")
        checkpoints.check_weights()
        run_folder = RunFolder(
            output=Path(options.output).expanduser(),
            corpus=Path(options.corpus).expanduser() if options.corpus else None,
            run_settings=hparams.run_settings(),
            corpus_settings=hparams.corpus_settings(user_examples.digest if len(user_examples) else None),
        )
        with run_folder.acquire(ranks):
            final_report = run_folder.final_report()
            if final_report:
                report = Report(**final_report)
            else:
                report = _generate_and_train(hparams, ranks, run_folder, encoder, user_examples)
            ranks.barrier()
            if ranks.is_main:
                run_folder.clean_up()
    return report


def _generate_and_train(
    hparams: Hyperparameters, ranks: Ranks, run_folder: RunFolder, encoder: Encoder, user_examples: UserExamples
) -> Report:
    checkpoints = hparams.checkpoints
    target_args = resolve_config(checkpoints, device=ranks.device, dtype=hparams.dtype, batch_invariant=False)
    target = load_target(checkpoints, target_args)
    checkpoint = run_folder.load_checkpoint()
    budget = TimeBudget(hparams.options)
    if checkpoint:
        report = Report(**checkpoint.report)
    else:
        report = build_corpus(hparams, ranks, run_folder, target, encoder, user_examples, budget)
    if report.had_less_time_than(budget.seconds):  # The run was resumed with a longer `--time`, so the corpus grows.
        grown = build_corpus(hparams, ranks, run_folder, target, encoder, user_examples, budget)
        report = _with_grown_corpus(report, grown, run_folder.corpus)
    saved_state = checkpoint.tensors if checkpoint else {}
    TrainingLoop(hparams, ranks, run_folder, target, budget, report, saved_state).run()
    return report


def _with_grown_corpus(report: Report, grown: Report, corpus_folder: Path) -> Report:
    """Return `report` with the larger corpus of `grown`, and keep the prompts trained on so far out of validation."""
    old_corpus = Corpus(corpus_folder, report.shards)
    validation = old_corpus.split(max_validation_hash=report.largest_held_out_key).validation
    return replace(
        report,
        shards=grown.shards,
        conversations=grown.conversations,
        tokens=grown.tokens,
        writing_seconds=grown.writing_seconds,
        largest_held_out_key=int(old_corpus.prompt_hashes[validation].max()),
    )
