"""The options `adapter`, `revision` and `chat_template`, in each interface."""

import json
import shlex
import shutil

import huggingface_hub
import pytest

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.loader.engine_args import EngineArgs
from dspine_runtime.utils.errors import BundleError
from dspine_trt import SamplingParams, defaults
from dspine_trt.cli import build_main, serve
from dspine_trt.serve.triton.settings import read_settings
from tests.support import servers
from tests.support.adapters import edit_adapter_config, save_adapter
from tests.support.kit import ANSWERS, DRAFTER, PROMPTS, TARGET, asked, edited, ids, open_kit

PARAMS = SamplingParams(max_tokens=24)
TEMPLATE = "{% for message in messages %}\né {{ message.content }}\n{% endfor %}\nA:\n"
RENDERED = "é hi\nA:"
SMALL = "--device", "cpu", "--speculation", "chain"


def answers(*models, **options):
    with open_kit(*models, speculation="chain", **options) as llm:
        return [ids(result) for result in llm.generate(PROMPTS, PARAMS)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An adapter of the kit's target that adds tokens, and the answers of the model that PEFT merges from it."""
    folder = tmp_path_factory.mktemp("tuned")
    model = save_adapter(TARGET, folder / "adapter", vocabulary=275, noise=0.03)
    model.merge_and_unload().save_pretrained(edited(TARGET, folder / "merged"))
    expected = answers(folder / "merged")
    assert expected != [answer[:24] for answer in ANSWERS]
    return folder / "adapter", expected


@pytest.fixture
def template(tmp_path):
    """The template as Notepad saves it."""
    (tmp_path / "mine.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "mine.jinja"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub in a dictionary from (hub id, revision) to a folder. Only the files that are asked for arrive."""
    commits = {}

    def download(hub_id, *, allow_patterns, revision, tqdm_class):
        revision = revision or "main"
        if (hub_id, revision) not in commits:
            raise OSError("Not Found")
        snapshot = tmp_path / "hub" / hub_id / revision
        snapshot.mkdir(parents=True, exist_ok=True)
        for path in commits[hub_id, revision].iterdir():
            if path.name in allow_patterns:
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return commits


def test_an_adapter_is_merged_as_the_model_beside_it_or_alone(tuned):
    adapter, expected = tuned
    assert answers(adapter) == answers(TARGET, adapter=adapter) == answers(None, adapter=adapter) == expected


def test_a_revision_is_the_models_and_an_adapter_names_its_bases(tuned, hub, tmp_path):
    adapter = shutil.copytree(tuned[0], tmp_path / "adapter")
    edit_adapter_config(adapter, base_model_name_or_path="org/base", revision="old")
    hub |= {("org/base", "old"): TARGET, ("org/lora", "v2"): adapter, ("org/lora", "main"): tuned[0]}
    assert answers("org/lora", revision="v2") == answers("org/base", revision="old", adapter="org/lora") == tuned[1]
    with pytest.raises(ValueError, match="its revision v3 could not be fetched"):
        open_kit("org/lora", revision="v3")


def test_an_adapter_of_the_default_target_gets_the_packaged_drafter(tuned, hub, tmp_path):
    adapter = shutil.copytree(tuned[0], tmp_path / "adapter")
    assert defaults.with_defaults(adapter, None) == (adapter, None)
    edit_adapter_config(adapter, base_model_name_or_path=defaults.TARGET)
    hub |= {(defaults.TARGET, "main"): TARGET, ("org/lora", "v2"): adapter}
    assert defaults.with_defaults(adapter, None) == (adapter, defaults.DRAFTER)
    assert defaults.with_defaults("org/lora", None, revision="v2") == ("org/lora", defaults.DRAFTER)


def test_the_packaged_drafter_is_left_out_if_it_does_not_fit_and_was_not_asked_for(tuned, hub):
    hub[defaults.TARGET, "main"] = TARGET
    assert defaults.open_checkpoints(EngineArgs(defaults.TARGET, adapter=tuned[0])).draft is None
    with pytest.raises(ValueError, match="made for another target"):
        defaults.open_checkpoints(EngineArgs(defaults.TARGET, defaults.DRAFTER_NAME, adapter=tuned[0]))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"revision": "main"}, "revision needs a hub id"),
        ({"revision": 7}, "revision must name"),
        ({"adapter": ["a", "b"]}, "adapter must be a path"),
        ({"adapter": TARGET}, "cannot read .*adapter_config.json"),
        ({"chat_template": TARGET}, "chat_template must be the path of a file"),
        ({"chat_template": TEMPLATE * 99}, "chat_template must be the path of a file"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(options, problem):
    with pytest.raises(ValueError, match=problem):
        open_kit(**options)


@pytest.mark.parametrize(
    ("contents", "problem"),
    [(b"", "never reads messages"), (b"{% for %}", "not valid Jinja"), (TEMPLATE.encode("utf-16"), "not UTF-8")],
)
def test_a_broken_template_is_refused_before_the_model_loads(template, contents, problem):
    template.write_bytes(contents)
    with pytest.raises(ValueError, match=f"mine.jinja.* {problem}"):
        open_kit(chat_template=template)


def test_a_template_file_renders_the_same_however_it_was_saved(template, tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}), encoding="utf-8-sig")
    for path in (template, tmp_path / "chat_template.json"):
        tokenizer = Checkpoints.open(TARGET, None, chat_template=path).target.tokenizer
        assert tokenizer.decode(tokenizer.encode_chat(asked("hi"), {}, 99)) == RENDERED


def test_a_bundle_holds_its_adapter_and_template(dspine, tuned, template, tmp_path):
    base = edited(TARGET, tmp_path / "base")
    adapter = shutil.copytree(tuned[0], tmp_path / "adapter")
    edit_adapter_config(adapter, base_model_name_or_path=str(base))
    bundle = tmp_path / "bundle"
    flags = "--adapter", adapter, "--chat-template", template, "--draft", DRAFTER, "--backend", "torch"
    assert dspine(*flags, "--output", bundle, program=build_main)[0] == 0

    (bundle / "adapter/adapter_config.json").write_text("{}")
    with pytest.raises(BundleError, match="adapter/adapter_config.json") as refusal:
        Checkpoints.open(bundle, None)
    assert dspine(*shlex.split(str(refusal.value).partition("run: dspine-build")[2]), program=build_main)[0] == 0

    for folder in (base, adapter):
        shutil.rmtree(folder)
    template.unlink()
    assert dspine("--rebuild", bundle, program=build_main)[0] == 0
    assert json.loads((bundle / "manifest.json").read_text())["format"] == 2
    assert answers(bundle, None) == tuned[1]
    for chat_template, is_bundled in ((None, True), (TARGET / "chat_template.jinja", False)):
        tokenizer = Checkpoints.open(bundle, None, chat_template=chat_template).target.tokenizer
        assert (tokenizer.decode(tokenizer.encode_chat(asked("hi"), {}, 99)) == RENDERED) == is_bundled
    for option in ("adapter", "revision"):
        with pytest.raises(ValueError, match=f"{option} cannot be given with a bundle"):
            Checkpoints.open(bundle, None, **{option: "other"})


def test_a_bundle_with_neither_stays_in_the_format_that_earlier_releases_read(dspine, hub, tmp_path):
    hub["org/base", "old"] = TARGET
    flags = "--target", "org/base", "--revision", "old", "--draft", DRAFTER, "--backend", "torch"
    assert dspine(*flags, "--output", tmp_path / "bundle", program=build_main)[0] == 0
    manifest = json.loads((tmp_path / "bundle/manifest.json").read_text())
    assert (manifest["format"], manifest["sources"]) == (1, {"revision": "old"})


def test_the_commands_take_them(dspine, tuned, template):
    flags = "--adapter", tuned[0], "--chat-template", template, *SMALL
    status, output, _ = dspine("generate", "hi", "--json", "--max-tokens", 24, "--draft", DRAFTER, *flags)
    with open_kit(tuned[0], speculation="off") as llm:
        assert (status, json.loads(output)["outputs"][0]["token_ids"]) == (0, ids(llm.generate(RENDERED, PARAMS)))
    assert "--peers cannot be used with an adapter" in dspine("bench", "--adapter", tuned[0], "--peers", "generate")[2]
    assert "takes no --chat-template" in dspine("bench", "--shapes", "qwen3-8b", "--chat-template", template)[2]
    assert "revision needs a hub id" in dspine("doctor", "--model", TARGET, "--revision", "main")[2]


def test_the_openai_server_takes_them(tuned, template):
    (port,) = servers.free_ports(1)
    url = f"http://127.0.0.1:{port}"
    flags = "--adapter", tuned[0], "--chat-template", template, "--draft", DRAFTER, *SMALL, "--port", port
    request = json.dumps({"model": "adapter", "messages": asked("hi"), "max_tokens": 24, "temperature": 0})
    with servers.command(*flags, ready=f"{url}/health"):
        reply = json.loads(servers.fetch(f"{url}/v1/chat/completions", request.encode())[1])
    with open_kit(tuned[0], chat_template=template, speculation="off") as llm:
        assert reply["choices"][0]["message"]["content"] == llm.chat(asked("hi"), PARAMS).outputs[0].content


def test_the_triton_model_gets_absolute_paths_and_a_revision_as_text(dspine, tuned, template, hub, monkeypatch):
    from tests.dspine_trt.serve.test_triton import parsed

    def launch(repository, *rest):
        settings.update(read_settings(parsed(repository), repository / "dspine"))

    settings = {}
    hub["org/base", "1"] = TARGET
    monkeypatch.setattr(serve, "launch", launch)
    monkeypatch.chdir(template.parent)
    (template.parent / "1").mkdir()
    flags = "--model", "org/base", "--revision", "1", "--adapter", tuned[0], "--chat-template", template.name
    assert dspine("serve", "--triton", *flags)[0] == 0
    args = EngineArgs(**settings)
    assert (args.revision, args.adapter, args.chat_template) == ("1", tuned[0], template)


def test_training_takes_them_and_resumes_only_with_the_same(dspine, tuned, template, questions, tmp_path):
    flags = "--prompts", questions, "--tokens", 600, "--steps", 2, "--max-tokens", 16, "--device", "cpu"
    flags += "--init", DRAFTER, "--output", tmp_path / "drafter"
    status, output, errors = dspine("train", "--adapter", tuned[0], "--chat-template", template, *flags)
    assert status == 0, errors
    assert "--chat-template" in output
    assert json.loads((tmp_path / "drafter/config.json").read_text())["vocab_size"] == 275
    assert answers(tuned[0], tmp_path / "drafter") == tuned[1]
    assert "chat_template was" in dspine("train", "--adapter", tuned[0], *flags)[2]
    assert "target was" in dspine("train", "--target", TARGET, "--chat-template", template, *flags)[2]
