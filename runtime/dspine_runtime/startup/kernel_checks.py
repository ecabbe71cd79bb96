"""Comparing each kernel that will serve with its reference on this card, and replacing those that fail."""

from collections.abc import Sequence
from functools import partial

import torch

from dspine_plugins.attention import tree_attention, without_splitting
from dspine_plugins.block_attention import block_attention
from dspine_plugins.operator import OPERATORS, Call, intercept_kernels
from dspine_runtime.utils.measurements import recall, remember
from dspine_runtime.utils.progress import track

from .comparison import compare_with_reference
from .compilation import UNCOMPILED, Variant, compile_passes, variant_of
from .dummy_batch import DummyBatch, Pass
from .fallbacks import avoid_known_crashes, blaming_crashes_on, fall_back, kernel_source_digest
from .hard_inputs import make_inputs_hard
from .results import Check, Outcome


class KernelChecker:
    """It knows which variants have passed on this card, with this driver and these libraries, in any process."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._passed: set[Variant] = set()
        self._launched: set[Variant] = set()
        self._remembered = self._recall_passes()
        avoid_known_crashes(device)

    def check(self, batch: DummyBatch, passes: Sequence[Pass]) -> None:
        """Compile all that `passes` launch, and run those of them that launch a variant which has yet to pass."""
        with batch:
            variants = compile_passes(passes)
        self._launched.update(*variants)
        # An operator's variants that did not compile count as one, since the first to fail replaces the operator.
        needed = []
        covered: set[Variant] = set()
        for run, launched in zip(passes, variants):
            unchecked = {variant for variant in launched - covered if not self._needs_no_check(variant)}
            if unchecked:
                needed.append(run)
                covered |= unchecked
        if not needed:
            return
        with batch:
            for run in track(needed, "Checking kernels"):
                batch.rewind()
                with intercept_kernels(partial(self._check_call, batch)):
                    run()
        remember("kernels", kernel_source_digest(), self._device, sorted(self._recall_passes() | self._passed))

    def results(self) -> list[Check]:
        checks = []
        for name, operator in sorted(OPERATORS.items()):
            variants = {variant for variant in self._launched if variant[0] == name}
            if operator.fallback:
                checks.append(Check(name, "fallback", f"PyTorch runs it, since {operator.fallback}"))
            elif variants and all(map(self._needs_no_check, variants)):
                outcome: Outcome = "passed" if variants & self._passed else "remembered"
                checks.append(Check(name, outcome, f"{len(variants)} variant{'s' * (len(variants) != 1)}"))
        return checks

    def _recall_passes(self) -> set[Variant]:
        return {(name, hashes) for name, hashes in recall("kernels", kernel_source_digest(), self._device) or ()}

    def _needs_no_check(self, variant: Variant) -> bool:
        return variant in self._passed or variant in self._remembered or bool(OPERATORS[variant[0]].fallback)

    def _check_call(self, batch: DummyBatch, call: Call) -> None:
        make_inputs_hard(call)
        if call.operator.fallback or self._needs_no_check(variant := variant_of(call)):
            call.run()
            return
        with blaming_crashes_on(call.operator.name, self._device):
            problem = compare_with_reference(call, batch.live_part)
            if not problem and call.operator in (tree_attention, block_attention):
                with without_splitting():
                    problem = compare_with_reference(call, batch.live_part)
        if problem:
            fall_back(call.operator.name, problem)
        elif variant[1] != UNCOMPILED:
            self._passed.add(variant)
