"""`dspine verify`."""

from argparse import Namespace
from pathlib import Path

from dspine_runtime.checkpoints.bundle import ENGINES, MODEL_FOLDERS, Bundle, is_bundle
from dspine_runtime.sampling_params import SamplingParams
from dspine_runtime.utils.device import choose_device
from dspine_runtime.utils.errors import BuildError, GenerationError, check_integer
from dspine_trt.llm import LLM
from dspine_trt.statistics import Speculation
from dspine_trt.tools.comparison import first_difference
from dspine_trt.tools.prompts import choose_prompts

from .arguments import ENGINE, MODEL, given, without_drafting

LEAST_ACCEPTANCE = 1.2  # A drafter that is broken, or made for another model, stays near 1.


def run(arguments: Namespace) -> None:
    options = given(arguments, MODEL, ENGINE)
    params = SamplingParams(max_tokens=check_integer("max_tokens", arguments.max_tokens, 8))
    if arguments.bundle and arguments.model:
        raise ValueError("give either a bundle or --model")
    conversations = choose_prompts(arguments.prompts, arguments.limit)

    source = arguments.bundle or arguments.model
    if arguments.bundle or (source and is_bundle(Path(source).expanduser())):
        options["model"] = source
        bundle = Bundle(Path(source).expanduser())
        bundle.check_files(*MODEL_FOLDERS, ENGINES, checksums=True)
        _report("ok", "checksums", f"all {len(bundle.manifest.files)} files match the manifest")
        if (
            bundle.manifest.engines
            and not arguments.remote_draft
            and choose_device(options.get("device", "auto")).type == "cuda"
        ):
            options.setdefault("backend", bundle.manifest.backend)  # A named backend cannot fall back to another.

    options.setdefault("speculation", "chain")  # Published acceptance lengths are for chains.
    with LLM(**options) as llm:
        if llm.setup.backend in (None, "ngram"):
            raise ValueError("there is no speculation to verify; give --draft, and a speculation other than off")
        if isinstance(llm.setup.parity, BuildError):
            raise llm.setup.parity
        parity = llm.setup.parity or "it runs the reference modules themselves"
        _report("ok" if llm.setup.parity else "skipped", "parity", f"{llm.setup.backend} backend: {parity}")
        prompts = [llm.encode_chat(messages, enable_thinking=False) for messages in conversations]
        results = llm.generate(prompts, params)
        mode = llm.setup.speculation
        may_round = not llm.setup.batch_invariant
    with LLM(**without_drafting(options)) as llm:
        plain = llm.generate(prompts, params)
        differences = [
            first_difference(
                llm, prompt, expected.outputs[0].token_ids, found.outputs[0].token_ids, other_may_round=may_round
            )
            for prompt, expected, found in zip(prompts, plain, results)
        ]

    for index, difference in enumerate(differences):
        if difference:
            _report("ok" if difference.is_rounding else "FAILED", f"prompt {index + 1}", str(difference))
    same = f"{differences.count(None)} of {len(prompts)} answers equal plain decoding's, token for token"
    wrong = any(difference and not difference.is_rounding for difference in differences)
    _report("FAILED" if wrong else "ok", "output", same)

    combined = Speculation([round_ for result in results for round_ in result.speculation.rounds])
    slow = combined.failed_rounds > 0 or combined.acceptance_length < LEAST_ACCEPTANCE
    length = f"{combined.acceptance_length:.2f} tokens a round over {len(combined.rounds)} rounds"
    _report("FAILED" if slow else "ok", "acceptance", f"{length} ({mode}, greedy, thinking off)")
    if wrong:
        raise GenerationError("speculation changed the output, and rounding does not explain it")
    if slow:
        cause = f"gave NaN in {combined.failed_rounds} rounds" if combined.failed_rounds else "is almost never right"
        advice = "is its server up?" if arguments.remote_draft else "was it trained for this target?"
        raise GenerationError(f"the drafter {cause}; {advice}")


def _report(outcome: str, check: str, detail: str) -> None:
    print(f"{outcome:<8} {check:<11} {detail}", flush=True)
