"""`dspine train`."""

import shlex
import sys
import textwrap
from argparse import Namespace

from dspine_trt.defaults import choose_model
from dspine_trt.train.options import TrainOptions
from dspine_trt.train.pipeline import train
from dspine_trt.train.ranks import join_ranks
from dspine_trt.train.stopping import Stopped

from .arguments import TARGET_FILES, TRAIN_BUDGET, TRAIN_DATA, TRAIN_DRAFTER, given
from .display import print_rows

_STOPPED = "Training stopped before its end. To resume it, run the same command again; --time may change."
_LEAST_USEFUL_ACCEPTANCE = 1.1  # Below this acceptance length, drafting costs more time than it saves.
_TOO_WEAK = "This drafter has learned too little to speed up its target. Train one for longer, in a new folder."


def run(arguments: Namespace) -> None:
    options = TrainOptions(
        str(choose_model(arguments.target, arguments.adapter)),
        arguments.output,
        arguments.prompts,
        arguments.conversations,
        **given(arguments, TARGET_FILES, TRAIN_DATA, TRAIN_BUDGET, TRAIN_DRAFTER),
    )
    with join_ranks(options.device) as ranks:
        try:
            report = train(options, ranks)
        except KeyboardInterrupt as interrupt:
            if ranks.is_main:
                print(_STOPPED, file=sys.stderr)
            if isinstance(interrupt, Stopped):
                raise SystemExit(128 + interrupt.signal_number) from None
            raise
    if ranks.is_main:
        print(f"Trained {options.output}")
        command = ["dspine", "chat", "--model", options.target, "--draft", options.output]
        for name, value in given(arguments, TARGET_FILES).items():
            command += ["--" + name.replace("_", "-"), value]
        print_rows(report.rows() | {"try it": shlex.join(command)})
        print(f"\n{textwrap.indent(report.chart(), '  ')}")
        if report.curve[-1].acceptance < _LEAST_USEFUL_ACCEPTANCE:
            print(f"\n{_TOO_WEAK}")
