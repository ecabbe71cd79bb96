"""Bundles, from `dspine-build` to generation. On the emulated GPU, plans run in `tests/emulator/tensorrt.py`."""

import json
import shutil
from functools import partial

import pytest
import torch

from dspine_build.builder import build
from dspine_build.toolchain import obstacle
from dspine_plugins.tensorrt import library
from dspine_runtime.backends.parity import Parity
from dspine_runtime.backends.tensorrt import TrtEngine
from dspine_runtime.checkpoints.bundle import File
from dspine_runtime.utils.device import upload
from dspine_runtime.utils.errors import BuildError
from dspine_runtime.utils.measurements import cache_folder
from dspine_runtime.utils.streams import side_stream
from dspine_trt import LLM, SamplingParams
from dspine_trt.cli import build_main
from tests.conftest import HAS_GPU
from tests.support.adapters import save_adapter
from tests.support.fakes import submit
from tests.support.families import make_variant
from tests.support.kit import ACCEPTED, ANSWERS, DRAFTER, PROMPTS, TARGET, edited, ids, kit_engine, open_kit
from tests.support.tensorrt import real_library

from .support import ON_GPU, SMALLEST, assert_answers, fallbacks, replaced
from .test_startup import give_wrong_output, replace_launch

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("plans")]

SIZES = {"max_batch_size": 4, "max_seq_len": 256, "max_num_tokens": 64}
CHAINS = SMALLEST | {"speculation": "chain", "max_draft_tokens": None}
BACKENDS = [
    "torch",
    "tensorrt",
    pytest.param("torch-tensorrt", marks=pytest.mark.real_gpu("standard TensorRT's builder needs one")),
]


@pytest.fixture(scope="module", autouse=True)
def runtime():
    """The emulated TensorRT runtime, or None where there is a real card or no TensorRT-RTX."""
    if HAS_GPU or library.RTX not in library.installed():
        yield None
        return
    pytest.importorskip("triton")
    from tests.emulator.tensorrt import emulated_runtime

    with emulated_runtime(real_library()) as emulated:
        yield emulated


def require(backend):
    if backend != "torch" and (problem := obstacle(backend, torch.device("cuda" if HAS_GPU else "cpu"))):
        pytest.skip(problem)


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """Gives the kit's float32 bundle for a backend. Each is built once, on the GPU of the first test to ask."""
    folder = tmp_path_factory.mktemp("bundles")

    def bundle_for(backend):
        require(backend)
        if not (folder / backend).exists():
            models = f"--target={TARGET}", f"--draft={DRAFTER}", f"--output={folder / backend}"
            sizes = [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
            assert build_main([*models, f"--backend={backend}", "--dtype=float32", *sizes]) == 0
        return folder / backend

    return bundle_for


def accepted(results):
    return [result.speculation.accepted for result in results]


def assert_authors_chains(llm):
    result = llm.generate(PROMPTS[0])
    assert (ids(result), result.speculation.accepted) == (ANSWERS[0], ACCEPTED[0])


@pytest.mark.quick
def test_plans_grow_the_cpus_trees_in_replayed_graphs(bundles):
    with open_kit(**SMALLEST | {"device": "cpu"}, calibrate=False) as llm:
        on_cpu = llm.generate(PROMPTS[0])
    with open_kit(bundles("tensorrt"), None, **SMALLEST, calibrate=False) as llm:
        result = llm.generate(PROMPTS[0])
        outcomes = {check.name: check.outcome for check in llm.setup.checks}
        assert (llm.setup.backend, outcomes["CUDA graphs"], fallbacks(llm)) == ("tensorrt", "passed", {})
    assert ids(result) == ANSWERS[0]
    assert result.speculation.accepted == on_cpu.speculation.accepted


@pytest.mark.quick
def test_plans_accept_as_the_authors_do(bundles):
    with open_kit(bundles("tensorrt"), None, **CHAINS) as llm:
        assert (llm.setup.backend, fallbacks(llm)) == ("tensorrt", {})
        assert_authors_chains(llm)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_drafts_as_the_authors_do(bundles, backend):
    with open_kit(bundles(backend), None, backend=backend, speculation="chain", **ON_GPU) as llm:
        assert llm.setup.backend == backend
        for results in (llm.generate(PROMPTS), [llm.generate(prompt) for prompt in PROMPTS]):
            assert [ids(result) for result in results] == ANSWERS
            assert accepted(results) == ACCEPTED


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_default_bundle_matches_the_reference_and_accepts_well(tmp_path, backend):
    require(backend)
    build(TARGET, DRAFTER, tmp_path / "bundle", backend=backend, max_batch_size=1, max_num_tokens=64)
    with LLM(tmp_path / "bundle", backend=backend) as llm:
        assert (llm.setup.dtype, llm.setup.draft_precision) == (torch.bfloat16, "int8")
        assert isinstance(llm.setup.parity, Parity), llm.setup.parity
        result = llm.generate(PROMPTS[0])
    assert ids(result) == ANSWERS[0]
    assert result.speculation.acceptance_length > 8


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_adapter_that_adds_tokens_drafts_as_on_the_cpu(tmp_path, backend):
    require(backend)
    save_adapter(TARGET, tmp_path / "adapter", vocabulary=275, noise=0.02)
    build(tmp_path / "adapter", DRAFTER, tmp_path / "bundle", backend=backend, dtype="float32", **SIZES)
    with open_kit(tmp_path / "adapter", speculation="chain") as llm:
        on_cpu = llm.generate(PROMPTS[0])
    with open_kit(tmp_path / "bundle", None, backend=backend, **CHAINS) as llm:
        assert (llm.setup.backend, fallbacks(llm)) == (backend, {})
        result = llm.generate(PROMPTS[0])
    assert (ids(result), result.speculation.accepted) == (ids(on_cpu), on_cpu.speculation.accepted)
    assert result.speculation.acceptance_length > 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name",
    ["dflash", "dspark", "dspark rnn", "dflash2", "jetspec", "dspark as specforge", "dspark reduced as speculators"],
)
def test_each_family_drafts_as_on_the_cpu(tmp_path, name, backend):
    require(backend)
    draft = make_variant(name, tmp_path / "draft")
    build(TARGET, draft, tmp_path / "bundle", backend=backend, dtype="float32", **SIZES)
    with open_kit(TARGET, draft, speculation="chain") as llm:
        on_cpu = llm.generate(PROMPTS)
    with open_kit(tmp_path / "bundle", None, backend=backend, speculation="chain", **ON_GPU) as llm:
        assert accepted(llm.generate(PROMPTS)) == accepted(on_cpu)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quantized_drafter_searches_its_reduced_vocabulary(tmp_path, backend):
    require(backend)
    draft = make_variant("dflash reduced as speculators", tmp_path / "draft")
    build(TARGET, draft, tmp_path / "bundle", backend=backend, dtype="bfloat16", draft_precision="int8", **SIZES)
    with open_kit(tmp_path / "bundle", None, backend=backend, **ON_GPU | {"dtype": "bfloat16"}) as llm:
        assert llm.generate(PROMPTS[0]).speculation.acceptance_length > 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_plan_drafts_a_short_block_as_the_start_of_a_whole_one(bundles, backend):
    engine = kit_engine(bundles(backend), None, backend=backend, **ON_GPU)
    request = submit(engine, PROMPTS[0], max_tokens=50)
    while not request.tokens:
        engine.step()

    def draft(depth):
        batch = engine.executor.state.gather(upload([1], torch.device("cuda")))
        return [
            tensor.cpu()
            for tensor in engine.executor.drafter.block.draft(
                batch.anchors, batch.context_lens, batch.page_table, depth
            )
        ]

    whole, short = (engine.runner.do(partial(draft, depth)) for depth in (15, 3))
    torch.testing.assert_close(short, [tensor[:, :3] for tensor in whole], atol=1e-3, rtol=0)


def test_plans_with_the_smallest_limits_serve(tmp_path):
    """Start-up's own trial passes must keep within the plans' profiles too."""
    require("tensorrt")
    limits = {"max_batch_size": 1, "max_seq_len": len(PROMPTS[0]) + 24, "max_num_tokens": 16}
    build(TARGET, DRAFTER, tmp_path / "bundle", backend="tensorrt", dtype="float32", **limits)
    with LLM(tmp_path / "bundle", backend="tensorrt", speculation="tree") as llm:
        assert_answers(llm)


@pytest.mark.parametrize("name", ["gated_injection", "top_k"])
def test_a_wrong_kernel_in_a_plugin_is_replaced_and_the_plans_still_serve(bundles, failures, name):
    bundle = bundles("tensorrt")
    replace_launch(failures, name, give_wrong_output)
    with open_kit(bundle, None, **CHAINS) as llm:
        assert llm.setup.backend == "tensorrt"
        assert replaced(llm) == {name}
        assert_authors_chains(llm)


def another_drafters_plan(folder):
    def nudge(weights):
        weights["selected_prefix_bridge.gate.bias"] += 0.5

    draft = edited(DRAFTER, folder / "draft", weights=nudge)
    build(TARGET, draft, folder / "other", backend="tensorrt", dtype="float32", **SIZES)
    return (folder / "other/engines/block.plan").read_bytes()


@pytest.mark.parametrize(
    ("make_plan", "reason"),
    [(another_drafters_plan, "does not match the reference"), (lambda folder: b"no plan", "could not load block.plan")],
    ids=["wrong", "unreadable"],
)
def test_a_bad_plan_is_refused_by_name_and_left_out_by_auto(
    bundles, failures, no_compiler, tmp_path, make_plan, reason
):
    bundle = shutil.copytree(bundles("tensorrt"), tmp_path / "bundle")
    (bundle / "engines/block.plan").write_bytes(make_plan(tmp_path))
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["files"]["engines/block.plan"] = vars(File.of(bundle / "engines/block.plan"))
    (bundle / "manifest.json").write_text(json.dumps(manifest))

    with pytest.raises(BuildError, match=reason):
        open_kit(bundle, None, backend="tensorrt", **SMALLEST)
    with open_kit(bundle, None, **SMALLEST) as llm:
        assert llm.setup.backend == "torch"
        assert reason in llm.setup.backend_reason
        assert_answers(llm)


def test_prefill_of_any_length_binds_a_context_for_each_power_of_two_at_most(bundles, runtime, emulator):
    with open_kit(bundles("tensorrt"), None, **SMALLEST) as llm:
        for length in range(1, 33):
            llm.generate([length] * length, SamplingParams(max_tokens=1))
    assert runtime.engines[-2].contexts <= len([1, 2, 4, 8, 16, 32, 64])


@pytest.fixture
def compilations(bundles, runtime, emulator, failures, tmp_path):
    """Opens the context plan, runs it with each number of tokens, and returns how many shapes were compiled."""
    path, device = bundles("tensorrt") / "engines/context.plan", torch.device("cuda", 0)
    failures.setenv("DSPINE_CACHE", str(tmp_path / "empty cache"))  # The build may have left one of its own.

    def start(*token_counts):
        plan = TrtEngine(real_library(), path, device, copied=2)
        engine = runtime.engines[-1]
        with side_stream(device):
            for tokens in token_counts:
                inputs = tuple(torch.ones(tokens, *shape[1:], device=device) for _, _, shape in engine.network.inputs)
                assert plan.run(inputs, tokens)[0].isfinite().all()
        return engine.compilations

    return start


def runtime_cache_file():
    (path,) = cache_folder().glob("tensorrt-rtx-*")
    return path


@pytest.mark.quick
def test_a_start_compiles_only_for_shapes_that_no_earlier_one_met(compilations):
    assert [compilations(8, 16), compilations(8, 16), compilations(16, 32), compilations(8, 16, 32)] == [2, 0, 1, 0]
    written = runtime_cache_file().stat().st_ino
    compilations(8)
    assert runtime_cache_file().stat().st_ino == written


@pytest.mark.quick
@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x.replace(b"(8,", b"(9,")])
def test_a_damaged_runtime_cache_is_replaced(compilations, damage):
    compilations(8, 16)
    runtime_cache_file().write_bytes(damage(runtime_cache_file().read_bytes()))
    assert [compilations(8, 16), compilations(8, 16)] == [2, 0]


@pytest.mark.quick
def test_a_runtime_cache_that_is_refused_or_cannot_be_written_costs_only_time(compilations, failures, tmp_path):
    compilations(8)
    with failures.context() as patch:
        patch.setattr("tests.emulator.tensorrt.RuntimeCache.deserialize", lambda cache, blob: False)
        assert compilations(8) == 1
    with failures.context() as patch:
        patch.setattr("dspine_runtime.utils.measurements.driver_version", lambda: "another")
        assert compilations(8) == 1
    (tmp_path / "file").touch()
    failures.setenv("DSPINE_CACHE", str(tmp_path / "file/cache"))
    assert [compilations(8), compilations(8)] == [1, 1]


@pytest.mark.quick
def test_the_emulated_runtime_has_only_methods_that_the_real_one_has(emulator):
    from tests.emulator import tensorrt

    trt = real_library().api
    pairs = [
        (tensorrt.Runtime, trt.Runtime),
        (tensorrt.Engine, trt.ICudaEngine),
        (tensorrt.ExecutionContext, trt.IExecutionContext),
        (tensorrt.RuntimeConfig, trt.IRuntimeConfig),
        (tensorrt.RuntimeCache, trt.IRuntimeCache),
    ]
    public = {name for emulated, real in pairs for name in set(dir(emulated)) - set(dir(real)) if name[0] != "_"}
    assert public == {"report", "examples", "describe", "allocation_strategy", "cache"}, "only its own helpers"
