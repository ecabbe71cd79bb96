"""A clock that only work moves, and what a run has recorded."""

import json

from dspine_runtime.models.causal_lm import CausalLM
from dspine_runtime.spec_decode.block_drafter import BlockPass
from dspine_trt.train import clock, storage
from dspine_trt.train.optimizer import Optimizer
from dspine_trt.train.student import Student
from dspine_trt.train.weights import Weights


def report(folder):
    return json.loads((folder / "training/run.json").read_text())["report"]


class FakeMachine:
    """At a `slowness` of 1, each piece of work takes roughly what it would for a 360M target on one AVX2 core."""

    def __init__(self, monkeypatch):
        self.seconds = 0.0
        self.slowness = 1.0
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(clock, "now", lambda: self.seconds)
        self.charge(CausalLM, "forward", lambda target, tokens, *rest: 0.08 + 0.007 * len(tokens))
        self.charge(Weights, "fresh", lambda *arguments: 3)
        self.charge(Student, "draft", lambda student, batch, prob: batch.tokens.numel() / 600)
        self.charge(Optimizer, "step", lambda *arguments: 3.5)
        self.charge(BlockPass, "draft", lambda drafter, anchors, *rest: 0.02 + 0.015 * len(anchors))
        self.charge(storage, "save_file", lambda *arguments: 0.5)

    def charge(self, owner, name, cost):
        """Each call of `owner.name` takes the seconds that `cost` gives for its arguments."""
        real = getattr(owner, name)

        def charged(*arguments):
            self.seconds += self.slowness * cost(*arguments)
            return real(*arguments)

        self._monkeypatch.setattr(owner, name, charged)
