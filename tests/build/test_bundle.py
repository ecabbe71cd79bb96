"""Writing, moving, checking and rebuilding bundles. Their plans run in `tests/gpu/test_plans.py`."""

import contextlib
import importlib
import json
import shlex
import shutil
import socket

import pytest
import torch

from dspine_build import builder, staging
from dspine_build.builder import build
from dspine_build.toolchain import Toolchain
from dspine_plugins.tensorrt import library
from dspine_runtime.backends import selector
from dspine_runtime.checkpoints.bundle import Bundle, File
from dspine_runtime.checkpoints.files import ModelFiles
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.utils.errors import BuildError, BundleError
from dspine_trt.cli import build_main
from tests.support.kit import ACCEPTED, DRAFTER, J_ANSWER, TARGET, J, edited, ids, open_kit
from tests.support.tensorrt import real_library

pytestmark = pytest.mark.no_gpu


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_manifest(bundle, section, **changes):
    manifest = json.loads((bundle / "manifest.json").read_text())
    (manifest[section] if section else manifest).update(changes)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


class UnusedLibrary:
    """A TensorRT that must not be asked to open a plan."""

    name, version = library.RTX, "9.2.0.5"
    building = contextlib.nullcontext

    def load_engine(self, plan):
        pytest.fail("a plan was opened")


def write_plan(graph, tensorrt, capability, path):
    path.write_text(f"the plan of {graph.name}")


def use_route(patch, route):
    toolchain = Toolchain("tensorrt", UnusedLibrary(), "sm_89", None, torch.device("cpu"), route)
    patch.setattr(builder, "choose_toolchain", lambda backend, *_: None if backend == "torch" else toolchain)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    output = tmp_path_factory.mktemp("built") / "bundle"
    with pytest.MonkeyPatch.context() as patch:
        use_route(patch, write_plan)
        build(TARGET, DRAFTER, output, dtype="float32", max_batch_size=8, max_num_tokens=48)
    return output


@pytest.fixture
def tensorrt(monkeypatch):
    """This machine seems to have an sm_89 GPU, and the TensorRT that the bundle was built with."""
    monkeypatch.setattr(library, "installed", lambda: [library.RTX])
    monkeypatch.setattr(library, "load", lambda name: UnusedLibrary())
    monkeypatch.setattr(selector, "architecture", lambda device: "sm_89")


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / "my bundle")


def test_a_bundle_moves_and_loads_with_no_sources_no_network_and_no_writes(tmp_path, monkeypatch):
    sources = [edited(model, tmp_path / model.name) for model in (TARGET, DRAFTER)]
    build(*sources, tmp_path / "first", backend="torch", max_seq_len=512)
    for source in sources:
        shutil.rmtree(source)
    moved = (tmp_path / "first").rename(tmp_path / "second")
    before = contents(tmp_path)
    monkeypatch.setattr(socket, "socket", None)
    with open_kit(moved, None, speculation="chain") as llm:
        assert (llm.generate(J).speculation.accepted, llm.limits.max_seq_len) == (ACCEPTED[0], 512)
    assert contents(tmp_path) == before
    assert list(tmp_path.iterdir()) == [moved]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"version": "9.2.0.4"}, "tensorrt-rtx: built with 9.2.0.4, found 9.2.0.5"),
        ({"library": "tensorrt"}, "tensorrt: built with 9.2.0.5, found none installed"),
        ({"architecture": "sm_90"}, "GPU architecture: built with sm_90, found sm_89"),
        ({"plugins": "0"}, "plugin version: built with 0, found 2"),
        ({"dtype": "bfloat16"}, "dtype: built with bfloat16, found float32"),
    ],
)
def test_a_mismatch_is_refused_before_any_plan_is_opened(tensorrt, bundle, change, said):
    edit_manifest(bundle, "engines", **change)
    with pytest.raises(BundleError, match=f"{said}; run: dspine-build --rebuild '{bundle}'"):
        open_kit(bundle, None, backend="tensorrt")
    with open_kit(bundle, None) as llm:
        assert (llm.setup.backend, said in llm.setup.backend_reason) == ("torch", True)


def test_another_draft_precision_than_the_plans_is_refused(tensorrt, bundle):
    with pytest.raises(BundleError, match="built with full, found int8; .* --draft-precision int8"):
        open_kit(bundle, None, backend="tensorrt", draft_precision="int8")


def test_a_changed_plan_is_not_opened(tensorrt, bundle):
    plan = bundle / "engines/block.plan"
    plan.write_bytes(plan.read_bytes()[::-1])
    with pytest.raises(BundleError, match="engines/block.plan: built with SHA-256 .* --rebuild"):
        open_kit(bundle, None, backend="tensorrt")


def test_another_target_of_the_same_size_is_refused_whatever_the_backend(bundle, tmp_path):
    tuned = edited(TARGET, tmp_path / "tuned", weights=lambda w: w["model.layers.2.mlp.up_proj.weight"].mul_(1.01))
    shutil.copy(tuned / "model.safetensors", bundle / "target")
    edit_manifest(bundle, "files", **{"target/model.safetensors": vars(File.of(tuned / "model.safetensors"))})
    built, found = Bundle(bundle).manifest.target.fingerprint, ModelFiles(tuned).fingerprint()
    with pytest.raises(
        BundleError, match=f"target fingerprint: built with {built}, found {found}; run: dspine-build --target"
    ):
        open_kit(bundle, None)


@pytest.mark.parametrize(
    ("damage", "options", "said"),
    [
        (
            lambda bundle: (bundle / "target/tokenizer.json").unlink(),
            {},
            "tokenizer.json: built with a file, found none",
        ),
        (lambda bundle: (bundle / "draft/model.safetensors").write_bytes(b""), {}, "found 0 bytes"),
        (lambda bundle: edit_manifest(bundle, None, format=3), {}, "format 3.*upgrade"),
        (lambda bundle: edit_manifest(bundle, None, limits={}), {}, "limits.max_batch_size is missing"),
        (lambda bundle: edit_manifest(bundle, "files", **{"../x": {}}), {}, "outside the bundle"),
        (lambda bundle: None, {"max_batch_size": 9}, "built with 8, found 9; .* --max-batch-size 9"),
        (lambda bundle: None, {"backend": "torch-tensorrt"}, "built with tensorrt, found torch-tensorrt"),
        (lambda bundle: None, {"draft": DRAFTER}, "holds its own"),
    ],
)
def test_a_bundle_that_cannot_serve_says_why(bundle, damage, options, said):
    damage(bundle)
    with pytest.raises(ValueError, match=said):
        open_kit(bundle, **{"draft": None} | options)


def test_a_failed_build_leaves_the_old_bundle_intact(bundle, monkeypatch, capsys):
    def route(graph, tensorrt, capability, path):
        if graph.name == "block":
            raise BuildError("out of memory")
        path.write_bytes(b"plan")

    use_route(monkeypatch, route)
    before = contents(bundle.parent)
    assert (
        build_main(["--target", str(TARGET), "--draft", str(DRAFTER), "--output", str(bundle), "--backend", "tensorrt"])
        == 1
    )
    assert capsys.readouterr().err.endswith("dspine-build: error: out of memory\n")
    assert contents(bundle.parent) == before

    assert build_main(["--target", str(TARGET), "--draft", str(DRAFTER), "--output", str(bundle)]) == 0
    assert "torch backend, since TensorRT failed: out of memory" in capsys.readouterr().err
    assert Bundle(bundle).manifest.backend == "torch"


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_build_replaces_a_bundle_and_clears_what_a_killed_one_left(bundle, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(staging, "_RENAME_EXCHANGE", 1 << 20)
    (bundle.with_name(f".{bundle.name}.partial") / "new/engines").mkdir(parents=True)
    build(TARGET, DRAFTER, bundle, backend="torch")
    assert (list(bundle.parent.iterdir()), (bundle / "engines").exists()) == ([bundle], False)


def test_a_build_deletes_nothing_that_it_did_not_write(bundle, tmp_path):
    (bundle / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for output in (bundle, bundle / "target", bundle / "notes.txt", tmp_path):
        with pytest.raises(BundleError, match="notes.txt is not part|is not a bundle"):
            build(TARGET, DRAFTER, output, backend="torch")
    assert contents(tmp_path) == before


def test_two_builds_cannot_write_one_bundle(tmp_path):
    with staging.staged(tmp_path / "bundle"), pytest.raises(BundleError, match="another dspine-build"):
        build(TARGET, DRAFTER, tmp_path / "bundle", backend="torch")


def test_a_build_reads_no_decoder_layer_of_the_target(tmp_path, monkeypatch):
    read, tensor = [], ModelFiles.tensor
    monkeypatch.setattr(ModelFiles, "tensor", lambda files, name: read.append(name) or tensor(files, name))
    real_library()
    manifest = build(TARGET, DRAFTER, tmp_path / "bundle", backend="tensorrt", arch="sm_86", max_batch_size=1).manifest
    assert "fc.weight" in read
    assert not [name for name in read if name.startswith("model.layers")]
    assert (manifest.engines.architecture, manifest.engines.dtype) == ("sm_86", "bfloat16")
    assert {"engines/context.plan", "engines/block.plan"} < manifest.files.keys()


def test_the_command_in_a_refusal_mends_the_bundle_with_the_real_builder(bundle):
    version = real_library().version
    with pytest.raises(BundleError) as refusal:
        open_kit(bundle, None, backend="tensorrt")
    before = Bundle(bundle).manifest
    assert build_main(shlex.split(str(refusal.value).partition("run: ")[2])[1:]) == 0

    after = Bundle(bundle).manifest
    assert after.engines.architecture == "sm_89"
    assert (after.engines.version, after.limits, after.target, after.dtype) == (
        version,
        before.limits,
        before.target,
        "float32",
    )
    with pytest.raises(BundleError, match="needs a GPU"):
        open_kit(bundle, None, backend="tensorrt")
    with open_kit(bundle, None) as llm:
        assert (ids(llm.generate(J)), llm.setup.backend_reason) == (J_ANSWER, "the engines need a GPU")


@pytest.mark.parametrize(
    ("options", "named"),
    [({"dtype": "float16"}, "float16"), ({"backend": "torch-tensorrt"}, "torch-tensorrt"),
     ({"arch": "sm_90"}, "arch|not installed"),
     ({"backend": "torch", "arch": "sm_89"}, "arch"), ({"max_seq_len": 2000}, "max_seq_len")],
)  # fmt: skip
def test_a_bad_option_is_refused_before_anything_is_written(tmp_path, options, named):
    with pytest.raises((ValueError, BuildError), match=named):
        build(TARGET, DRAFTER, tmp_path / "bundle", **options)
    assert list(tmp_path.iterdir()) == []


def test_without_tensorrt_auto_builds_for_torch_and_a_named_backend_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "installed", list)
    assert build(TARGET, DRAFTER, tmp_path / "bundle").manifest.backend == "torch"
    with pytest.raises(BuildError, match="`rtx` extra"):
        build(TARGET, DRAFTER, tmp_path / "bundle", backend="tensorrt")


def test_an_edited_config_is_noticed_and_the_command_builds_the_same_bundle_again(tmp_path):
    bundle = tmp_path / "bundle"
    before = build(TARGET, DRAFTER, bundle, backend="torch", dtype="float32", max_batch_size=2).manifest
    config = bundle / "target/config.json"
    config.write_text(config.read_text().replace("1000000.0", "2000000.0"))
    with pytest.raises(BundleError, match="target/config.json: built with SHA-256") as refusal:
        Checkpoints.open(bundle, None)
    assert build_main(shlex.split(str(refusal.value).partition("run: ")[2])[1:]) == 0
    assert Bundle(bundle).manifest == before


def test_auto_survives_a_tensorrt_that_cannot_be_imported(tensorrt, bundle, monkeypatch):
    monkeypatch.setattr(library, "load", lambda name: importlib.import_module("libnvinfer"))
    with open_kit(bundle, None) as llm:
        assert (llm.setup.backend, "cannot be loaded" in llm.setup.backend_reason) == ("torch", True)
