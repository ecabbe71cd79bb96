"""No wrong kernel, compiler or graph reaches an answer: start-up finds it, names it, and goes on without it."""

from types import SimpleNamespace

import pytest
import torch

from dspine_plugins.attention import may_split
from dspine_plugins.gemm import TILINGS
from dspine_plugins.operator import OPERATORS, Call
from dspine_runtime.core.round_shapes import PrefillShape
from dspine_runtime.executor.cuda_graphs import CudaGraphs
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.layers.linear import Linear
from dspine_runtime.startup import gemm_autotune, kernel_checks
from dspine_runtime.startup.compilation import variant_of
from dspine_runtime.startup.fallbacks import avoid_known_crashes
from dspine_runtime.utils.errors import BuildError
from dspine_runtime.utils.measurements import ignoring_earlier_results
from dspine_trt import SamplingParams
from dspine_trt.cli import main
from tests.support.fakes import drain, run, submit
from tests.support.hybrid import save_hybrid
from tests.support.kit import ANSWERS, DRAFTER, PROMPTS, TARGET, ids, kit_engine, open_kit

from .support import ON_GPU, SMALLEST, assert_answers, fallbacks, replaced

pytestmark = pytest.mark.gpu

ON_THE_GPU = OPERATORS.keys() - {"panel_linear", "swiglu"}  # The epilogue of a GEMM replaces the second.
HYBRID_ONLY = {
    "gdn_chains",
    "gdn_trees",
    "replay_path",
    "sigmoid_gate",
    "norm_rope_store",
    "mixture_of_experts",
    "add_norm",
}
OF_THE_KIT = ON_THE_GPU - HYBRID_ONLY


def replace_launch(patch, name, launch):
    """`launch` takes the call, and a function that launches the real kernel."""
    operator = OPERATORS[name]
    kernel = operator.kernel

    def replacement(inputs, outputs, workspace, **attributes):
        call = Call(operator, inputs, outputs, workspace, attributes)
        launch(call, lambda: kernel.launch(inputs, outputs, workspace, **attributes))

    patch.setattr(operator, "kernel", SimpleNamespace(**vars(kernel) | {"launch": replacement}))


def give_wrong_output(call, launch):
    if not call.outputs:
        return lose_writes(call, launch)
    launch()
    output = call.outputs[0]
    output.neg_() if output.is_floating_point() else output.bitwise_xor_(1)


def lose_writes(call, launch):
    """The outputs are right, but the cache or the state is left as it was."""
    written = [call.argument(name) for name in call.operator.mutates]
    before = [tensor.clone() for tensor in written]
    launch()
    for tensor, original in zip(written, before):
        tensor.copy_(original)


def spoil_one_row(call, launch):
    launch()
    call.outputs[0][-1].mul_(1.1)


def fail_to_compile(call, launch):
    raise RuntimeError("ptxas failed")


def warnings_of(caplog):
    return "\n".join(caplog.messages)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Its folder, and its answer on the CPU."""
    folder = tmp_path_factory.mktemp("hybrid")
    save_hybrid(folder, experts=True)
    with open_kit(folder, None) as llm:
        return folder, ids(llm.generate(PROMPTS[0], SamplingParams(max_tokens=16)))


@pytest.mark.parametrize("name", sorted(OF_THE_KIT))
def test_a_wrong_kernel_is_replaced_by_name(failures, no_compiler, caplog, name):
    replace_launch(failures, name, give_wrong_output)
    with open_kit(**SMALLEST) as llm:
        assert replaced(llm) == {name}
        assert_answers(llm)
    assert f"PyTorch runs {name} in place of its kernel" in warnings_of(caplog)


@pytest.mark.parametrize(
    ("name", "fault"),
    [(name, give_wrong_output) for name in sorted(HYBRID_ONLY)]
    + [(name, lose_writes) for name in sorted(HYBRID_ONLY) if OPERATORS[name].mutates],
)
def test_a_wrong_kernel_of_a_hybrid_is_replaced_by_name(failures, no_compiler, hybrid, name, fault):
    replace_launch(failures, name, fault)
    with open_kit(hybrid[0], **SMALLEST) as llm:
        assert replaced(llm) == {name}
        assert ids(llm.generate(PROMPTS[0], SamplingParams(max_tokens=16))) == hybrid[1]


@pytest.mark.quick
def test_with_every_kernel_wrong_each_is_named_and_the_text_is_right(failures, no_compiler, hybrid):
    for name in ON_THE_GPU:
        replace_launch(failures, name, give_wrong_output)
    with open_kit(hybrid[0], **SMALLEST) as llm:
        assert fallbacks(llm).keys() == ON_THE_GPU - {"linear_rope_store"} | {"CUDA graphs", "batch invariance"}
        assert ids(llm.generate(PROMPTS[0], SamplingParams(max_tokens=16))) == hybrid[1]


@pytest.mark.quick
def test_faults_that_are_harder_to_see_are_found_too(failures, no_compiler):
    def ignore_the_grammar(call, launch):
        if call.argument("allowed") is not None:
            call = call._replace(inputs=[*call.inputs[:5], None, *call.inputs[6:]])
        sampler_mode.launch(call.inputs, call.outputs, call.workspace, **call.attributes)

    sampler_mode = OPERATORS["sample"].kernel
    faults = {
        "linear_rope_store": lose_writes,
        "advance_requests": lose_writes,
        "commit_path": lose_writes,
        "linear_swiglu": spoil_one_row,
        "rms_norm": lambda call, launch: None,
        "top_k": fail_to_compile,
        "sample": ignore_the_grammar,
    }
    for name, fault in faults.items():
        replace_launch(failures, name, fault)
    with open_kit(**SMALLEST) as llm:
        assert replaced(llm) == faults.keys()
        assert "ptxas failed" in fallbacks(llm)["top_k"]
        assert_answers(llm)


def wrong_after_the_first_prompt(call, launch):
    launch()
    if call.attributes["prefill"]:
        rows = torch.arange(len(call.outputs[0]), device="cuda")
        call.outputs[0].mul_(torch.where(rows < call.argument("query_ranges")[0, 1], 1, -1)[:, None, None])


def wrong_in_the_last_columns(call, launch):
    launch()
    call.outputs[0][..., -1:].mul_(-3)


def slightly_too_large(call, launch):
    launch()
    call.outputs[0].mul_(1.01)


def blind_to_stop_tokens(call, launch):
    stops = call.argument("stops")
    if stops is None:
        return launch()
    marked = stops.clone()
    stops.zero_()
    launch()
    stops.copy_(marked)


@pytest.mark.quick
def test_faults_in_a_corner_of_a_kernel_are_found_in_bfloat16(failures, no_compiler):
    faults = {
        "tree_attention": wrong_after_the_first_prompt,
        "linear": wrong_in_the_last_columns,
        "log_sum_exp": slightly_too_large,
        "sample": blind_to_stop_tokens,
        "accept": blind_to_stop_tokens,
    }
    for name, fault in faults.items():
        replace_launch(failures, name, fault)
    with open_kit(**SMALLEST | {"dtype": "bfloat16", "max_batch_size": 3}) as llm:
        assert replaced(llm) == faults.keys()


@pytest.mark.quick
def test_a_reference_that_can_be_captured_keeps_the_graphs(failures):
    replace_launch(failures, "linear_swiglu", give_wrong_output)
    with open_kit(draft=None, **SMALLEST | {"speculation": "off", "max_draft_tokens": None}) as llm:
        assert fallbacks(llm).keys() == {"linear_swiglu", "batch invariance"}
        assert_answers(llm)


def raising_compiler(function, **options):
    def compiled(*inputs):
        raise RuntimeError("no C compiler")

    return compiled


def compiler_that_is_wrong_for(requests):
    def compiler(function, **options):
        def compiled(*inputs):
            candidates, transitions = function(*inputs)
            return candidates, -transitions if len(candidates) == requests else transitions

        return compiled

    return compiler


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        pytest.param(raising_compiler, "no C compiler", marks=pytest.mark.quick),
        (compiler_that_is_wrong_for(1), "does not match the reference"),
        (compiler_that_is_wrong_for(2), "does not match the reference"),
    ],
)
def test_the_drafter_runs_without_a_compiler_that_fails(failures, caplog, compiler, reason):
    failures.setattr(torch, "compile", compiler)
    with open_kit(**SMALLEST) as llm:
        assert fallbacks(llm).keys() == {"drafter"}
        assert reason in fallbacks(llm)["drafter"]
        assert llm.generate(PROMPTS[0], SamplingParams(max_tokens=17)).speculation.accepted[:2] == [7, 7]
    assert "without torch.compile" in warnings_of(caplog)


def test_only_the_two_checked_variants_of_the_compiled_drafter_serve(monkeypatch):
    calls = []

    def counting_backend(graph, example_inputs):
        variant = len(calls)
        calls.append(0)

        def run(*inputs):
            calls[variant] += 1
            return graph.forward(*inputs)

        return run

    compiler = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compiler(function, backend=counting_backend, **options)
    )
    torch.compiler.reset()
    engine = kit_engine(**ON_GPU, speculation="tree")
    assert len(calls) == 2
    engine.runner.graphs.disable("the calls are being counted")
    for count, variant in ((1, 0), (2, 1), (4, 1)):
        before = calls[variant]
        requests = [submit(engine, PROMPTS[0][-12:], max_tokens=3) for _ in range(count)]
        drain(engine)
        assert calls[variant] > before and all(len(request.tokens) == 3 for request in requests)
    assert len(calls) == 2


PLAIN = ON_GPU | {"max_batch_size": 1, "max_num_tokens": 32, "speculation": "off"}


@pytest.mark.quick
@pytest.mark.parametrize("step", ["capture_begin", "capture_end"])
def test_rounds_run_eagerly_if_capture_raises(failures, no_compiler, caplog, step):
    real = getattr(torch.cuda.CUDAGraph, step)

    def failing(graph, *arguments, **options):
        if step == "capture_end":
            real(graph)
        raise RuntimeError("CUDA error: operation not permitted")

    failures.setattr(torch.cuda.CUDAGraph, step, failing)
    with open_kit(**SMALLEST if step == "capture_begin" else PLAIN) as llm:
        assert fallbacks(llm).keys() == {"CUDA graphs"}
        assert_answers(llm)
    assert warnings_of(caplog).count("without a CUDA graph") == 1


@pytest.mark.quick
def test_a_round_that_waits_for_the_device_runs_eagerly(failures):
    verify = RoundExecutor.verify

    def waiting(executor, rows, attn_metadata):
        rows.tokens.tolist()
        return verify(executor, rows, attn_metadata)

    failures.setattr(RoundExecutor, "verify", waiting)
    with open_kit(**PLAIN) as llm:
        assert fallbacks(llm).keys() == {"CUDA graphs"}
        assert_answers(llm)


@pytest.mark.quick
def test_graphs_that_replay_wrongly_are_given_up(failures, caplog):
    def wrong_in_graphs(call, launch):
        give_wrong_output(call, launch) if torch.cuda.is_current_stream_capturing() else launch()

    replace_launch(failures, "linear_swiglu", wrong_in_graphs)
    with open_kit(**PLAIN) as llm:
        assert fallbacks(llm).keys() == {"CUDA graphs", "generation"}
        assert_answers(llm)
    assert "running without CUDA graphs" in warnings_of(caplog)


@pytest.mark.quick
def test_a_pass_is_remembered_and_a_kernel_that_has_since_gone_wrong_still_reaches_no_answer(failures):
    def outcomes():
        with open_kit(**PLAIN) as llm:
            assert_answers(llm, tokens=8)
            return {check.outcome for check in llm.setup.checks if check.name in OPERATORS}

    assert [outcomes(), outcomes()] == [{"passed"}, {"remembered"}]
    with failures.context() as patch:
        patch.setattr("dspine_runtime.utils.measurements.driver_version", lambda: "another")
        assert outcomes() == {"passed"}
    replace_launch(failures, "linear_swiglu", give_wrong_output)
    assert outcomes() == {"fallback"}


@pytest.mark.quick
def test_the_load_is_refused_if_nothing_gives_the_right_tokens(failures):
    verify = RoundExecutor.verify

    def wrong(executor, rows, attn_metadata):
        logits, trace = verify(executor, rows, attn_metadata)
        return -logits, trace

    failures.setattr(RoundExecutor, "verify", wrong)
    with pytest.raises(BuildError, match="test generation on cuda:0 fails even in plain PyTorch: token 2 of"):
        open_kit(**PLAIN)
    assert not any(operator.fallback for operator in OPERATORS.values())


@pytest.mark.quick
@pytest.mark.parametrize("name", ["linear_swiglu", "linear"])
def test_a_kernel_that_crashes_the_device_is_refused_by_name_and_replaced_at_the_next_start(failures, emulator, name):
    def crash(call, launch):
        launches = emulator.counts["launches"]
        launch()
        if emulator.counts["launches"] > launches:
            emulator.lost = "an illegal memory access was encountered"

    replace_launch(failures, name, crash)
    if name == "linear":  # Tuning launches it first.
        failures.setattr(gemm_autotune, "LEAST_BYTES", 36_000)
    with pytest.raises(BuildError, match=f"the kernel of {name} crashed cuda:0 .*illegal memory access.*start again"):
        open_kit(**PLAIN)
    emulator.lost = None
    torch.cuda.synchronize()
    with open_kit(**PLAIN) as llm:
        assert "crashed the device in an earlier start" in fallbacks(llm)[name]
        assert_answers(llm, tokens=8)

    OPERATORS[name].fallback = None
    with ignoring_earlier_results():
        avoid_known_crashes(llm.setup.device)
    avoid_known_crashes(llm.setup.device)
    assert OPERATORS[name].fallback is None, "the doctor gives it another chance"


def tuned_engine(patch, **options):
    """The later a tiling is in the list, the faster it is here. Returns the engine, and the tilings that it chose."""
    tried, run_fused = [], Linear.run_fused

    def noting(*arguments, **attributes):
        tried.append(attributes.get("tiling"))
        return run_fused(*arguments, **attributes)

    patch.setattr(Linear, "run_fused", noting)
    patch.setattr(gemm_autotune, "LEAST_BYTES", 36_000)
    patch.setattr(gemm_autotune, "_PREFILL_TOKENS", 300)
    patch.setattr(gemm_autotune, "time_calls", lambda replay, device, repeats: [-tried[-1]])
    engine = kit_engine(**PLAIN, **options)
    layers = engine.executor.target.layers
    return engine, {x for module in layers.modules() for x in getattr(module, "tilings", ())}


LAST_INVARIANT = max(index for index, tiling in enumerate(TILINGS) if tiling.is_batch_invariant)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_tuning_leaves_out_a_wrong_candidate_however_fast_it_is(failures, caplog, quantization):
    def wrong_tiling(call, launch):
        give_wrong_output(call, launch) if call.attributes["tiling"] == LAST_INVARIANT else launch()

    replace_launch(failures, "linear", wrong_tiling)
    assert tuned_engine(failures, quantization=quantization)[1] == {LAST_INVARIANT - 1}
    assert OPERATORS["linear"].fallback is None
    assert f"tuning leaves out tiling {LAST_INVARIANT} of linear" in warnings_of(caplog)


def test_tuning_leaves_out_a_candidate_that_is_right_but_gives_other_bits(failures):
    def rounds_otherwise(call, launch):
        launch()
        if call.attributes["tiling"] == LAST_INVARIANT:
            call.outputs[0].mul_(1 + 2**-23)

    replace_launch(failures, "linear", rounds_otherwise)
    assert tuned_engine(failures)[1] == {LAST_INVARIANT - 1}


@pytest.mark.quick
def test_without_invariance_tuning_may_take_cublas(failures):
    engine, chosen = tuned_engine(failures, batch_invariant=False)
    assert [TILINGS[index].cublas for index in chosen] == [True]
    assert run(engine, PROMPTS[0], max_tokens=8).tokens == ANSWERS[0][:8]


def rounds_otherwise_in_trees(call, launch):
    launch()
    if call.attributes["nodes"] > 1 and not call.attributes["prefill"]:
        call.outputs[0].mul_(1 + 2**-23)


@pytest.mark.quick
def test_a_card_on_which_bits_differ_is_warned_of_or_refused_if_invariance_was_asked_for(failures, no_compiler, caplog):
    replace_launch(failures, "tree_attention", rounds_otherwise_in_trees)
    with open_kit(**SMALLEST) as llm:
        assert not llm.setup.batch_invariant
        assert fallbacks(llm) == {"batch invariance": "logits differ between plain decoding and a round of 8 tokens"}
    assert "an answer may change with speculation" in warnings_of(caplog)
    with pytest.raises(BuildError, match="batch_invariant was asked for, but does not hold on cuda:0: logits differ"):
        open_kit(**SMALLEST, batch_invariant=True)


def test_attention_that_is_wrong_only_where_it_is_not_split_is_replaced(failures, no_compiler):
    def wrong_when_unsplit(call, launch):
        launch() if may_split.get() else give_wrong_output(call, launch)

    replace_launch(failures, "tree_attention", wrong_when_unsplit)
    with open_kit(**SMALLEST) as llm:
        assert "tree_attention" in fallbacks(llm)
        assert_answers(llm)


def rounds_states_otherwise(call, launch):
    launch()
    call.argument("states").mul_(1 + 2**-20)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (fail_to_compile, "PyTorch runs replay_path"),
        (rounds_states_otherwise, "logits differ between plain decoding and a step after accepted drafts"),
    ],
)
def test_a_hybrid_is_not_called_invariant_if_its_commit_is_not(failures, no_compiler, hybrid, fault, problem):
    replace_launch(failures, "replay_path", fault)
    with open_kit(hybrid[0], **SMALLEST) as llm:
        assert fallbacks(llm)["batch invariance"] == problem


@pytest.mark.quick
def test_the_test_generation_replays_every_graph(failures, no_compiler):
    replayed = set()
    run_shape = CudaGraphs._run
    failures.setattr(CudaGraphs, "_run", lambda graphs, shape: replayed.add(shape) or run_shape(graphs, shape))
    engine = kit_engine(**ON_GPU | {"draft": None, "speculation": "off", "max_batch_size": 1, "max_num_tokens": 128})
    prefills = {shape for shape in engine.runner.graphs.shapes if isinstance(shape, PrefillShape)}
    assert len(prefills) == 2
    assert replayed >= set(engine.runner.graphs.shapes)


@pytest.mark.parametrize(
    "options",
    [{"draft": DRAFTER}, {"draft": TARGET}, {"max_batch_size": 1, "max_seq_len": 100, "quantization": "fp8"}],
    ids=["block drafter", "language model", "short context"],
)
def test_serving_launches_no_variant_that_start_up_did_not_check(monkeypatch, no_compiler, options):
    checkers, served = [], set()
    create, launch = kernel_checks.KernelChecker.__init__, Call.launch_kernel

    def creating(checker, *arguments, **options):
        checkers.append(checker)
        create(checker, *arguments, **options)

    monkeypatch.setattr(kernel_checks.KernelChecker, "__init__", creating)
    monkeypatch.setattr(gemm_autotune, "LEAST_BYTES", 36_000)
    monkeypatch.setattr(gemm_autotune, "_PREFILL_TOKENS", 300)
    engine = kit_engine(**ON_GPU | {"max_batch_size": 5, "max_num_tokens": 200, "speculation": "auto"} | options)
    engine.runner.graphs.disable("the launches are being watched")

    def watched(call):
        with monkeypatch.context() as patch:
            patch.setattr(Call, "launch_kernel", launch)
            served.add(variant_of(call))
        launch(call)

    monkeypatch.setattr(Call, "launch_kernel", watched)
    kinds = [{}, {"temperature": 1, "top_k": 5}, {"logprobs": 1}, {"frequency_penalty": 1}]
    for index, lengths in enumerate([[1], [2, 13], [16], [47, 3, 3], [96, 100, 7, 1, 1], [131], [330]]):
        for length in lengths:
            submit(
                engine, [3 + index] * min(length, engine.limits.capacity - 3), max_tokens=3, **kinds[index % len(kinds)]
            )
        drain(engine)
    (checker,) = checkers
    assert len(served) > 20
    assert served <= checker._passed | checker._remembered


def test_doctor_checks_every_kind_of_kernel_again_and_prints_a_table(failures, no_compiler, capsys):
    replace_launch(failures, "linear_swiglu", give_wrong_output)
    assert main(["doctor"]) == 0
    table = capsys.readouterr().out.partition("Checks on cuda:0")[2].splitlines()[1:]
    table = [line for line in table if not line.startswith("Checks on")]
    outcomes = {line.split()[0]: line.split()[1] for line in table}
    assert outcomes.pop("linear_swiglu") == "fallback"
    assert {outcomes[name] for name in ON_THE_GPU - {"linear_swiglu"}} == {"passed"}
    assert outcomes["drafter"] == outcomes["generation"] == "passed"
