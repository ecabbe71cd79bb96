"""`dspine train`."""

import shlex
import textwrap
from argparse import Namespace

from ..train.options import TrainOptions
from ..train.pipeline import train
from ..train.ranks import join_ranks
from .arguments import TRAIN_BUDGET, TRAIN_DATA, TRAIN_DRAFTER, given
from .display import print_rows


def run(arguments: Namespace) -> None:
    places = arguments.target, arguments.output, arguments.prompts, arguments.conversations
    options = TrainOptions(*places, **given(arguments, TRAIN_DATA, TRAIN_BUDGET, TRAIN_DRAFTER))
    with join_ranks(options.device) as ranks:
        report = train(options, ranks)
    if ranks.leads:
        print(f"Trained {options.output}")
        command = shlex.join(["dspine", "chat", "--model", options.target, "--draft", options.output])
        print_rows(report.rows() | {"try it": command})
        print(f"\n{textwrap.indent(report.chart(), '  ')}")
