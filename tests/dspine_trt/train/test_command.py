"""`dspine train`, end to end."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from dspine_runtime.config.drafters.dspine import BRIDGE
from dspine_trt import SamplingParams
from dspine_trt.train import hyperparameters, loop, schedule
from dspine_trt.train.data.corpus import Corpus
from dspine_trt.train.data.generator import DataGenerator
from dspine_trt.train.storage import locked
from dspine_trt.train.trainer import Trainer
from tests.dspine_trt.train.support import report
from tests.support.families import make_variant
from tests.support.generic import save_family
from tests.support.hybrid import save_hybrid
from tests.support.kit import ANSWERS, CASES, DRAFTER, KIT, PROMPTS, ROOT, TARGET, as_specforge, edited, ids, open_kit

FILES = ["README.md", "config.json", "model.safetensors", "training/.lock", "training/run.json"]


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()
    }


def served(folder, target=TARGET):
    """The acceptance length on the kit's questions."""
    with open_kit(target, folder, speculation="chain") as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=160))
    assert [ids(result) for result in results] == ANSWERS
    return fmean(count + 1 for result in results for count in result.speculation.accepted)


def test_with_no_data_it_trains_a_drafter_that_the_runtime_accepts_from(train, tmp_path):
    status, out, _ = train(tokens=20_000, steps=100)
    curve = [length for _, _, length in report(tmp_path / "drafter")["curve"]]
    assert status == 0 and curve[-1] > max(2, curve[0])
    assert f"{curve[-1]:.2f} tokens a round" in out
    assert re.search(rf"100 .* {curve[-1]:.2f} +#+\n", out) and re.search(rf"{max(curve):.2f} +#{{40}}\n", out)
    assert served(tmp_path / "drafter") > 2 and "learned too little" not in out

    written = contents(tmp_path / "drafter")
    assert [*written] == FILES
    assert str(tmp_path).encode() not in b"".join(written.values())
    assert b"    dspine train --target target --output drafter --tokens 20000 --steps 100" in written["README.md"]
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "drafter", DRAFTER))
    assert {re.sub(r"\d+", "", name): x.dtype for name, x in ours.items()} == {
        re.sub(r"\d+", "", name): x.dtype for name, x in theirs.items()
    }


@pytest.mark.parametrize("method", ["dspark", "dflash"])
def test_another_method_trains_in_its_authors_format(train, tmp_path, method):
    assert train("--method", method, "--block", 8, "--layers", 2, tokens=12_000, steps=70)[0] == 0
    assert min(report(tmp_path / "drafter")["curve"][-1][2], served(tmp_path / "drafter")) > 1.7
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "drafter", KIT / method))
    assert {*ours} == {*theirs}
    assert "method was" in train("--block", 8, "--layers", 2, tokens=12_000, steps=70)[2]


def test_init_keeps_its_method(train, tmp_path):
    assert "init is a drafter of method dspark" in train("--init", KIT / "dspark", "--method", "dflash")[2]
    assert "not a language model" in train("--init", TARGET)[2]
    assert "injection applies to method dspine" in train("--method", "dflash", "--no-injection")[2]
    assert train("--init", KIT / "dspark", "--learning-rate", 1e-5)[0] == 0
    assert served(tmp_path / "drafter") == pytest.approx(served(KIT / "dspark"), rel=0.05)


def test_a_hybrid_target_gets_a_drafter(train, tmp_path):
    save_hybrid(tmp_path / "hybrid")
    assert train("--target", tmp_path / "hybrid", "--max-tokens", 40, tokens=400)[0] == 0
    with open_kit(tmp_path / "hybrid", tmp_path / "drafter", speculation="chain") as llm:
        assert llm.generate(PROMPTS[0], SamplingParams(max_tokens=4)).speculation.drafted[0] == 11


def test_a_target_of_the_transformers_backend_gets_a_drafter(train, tmp_path):
    save_family(tmp_path / "gemma", "gemma 2")
    assert train("--target", tmp_path / "gemma", "--max-tokens", 40, tokens=400)[0] == 0
    with open_kit(tmp_path / "gemma", tmp_path / "drafter", speculation="chain") as llm:
        assert llm.generate(PROMPTS[0], SamplingParams(max_tokens=4)).speculation.drafted[0] == 11


def test_a_finished_run_is_never_written_again(train, tmp_path):
    _, summary, _ = train()
    before = contents(tmp_path / "drafter")
    assert train()[:2] == (0, summary)
    assert "steps was 4, and is now 5" in train(steps=5)[2]
    assert contents(tmp_path / "drafter") == before


def test_a_folder_with_other_files_is_left_alone(train, tmp_path):
    before = contents(shutil.copytree(DRAFTER, tmp_path / "theirs"))
    assert "output" in train(output="theirs")[2]
    assert "corpus" in train("--corpus", tmp_path / "theirs")[2]
    assert "separate folders" in train("--corpus", tmp_path / "drafter")[2]
    assert contents(tmp_path / "theirs") == before


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with locked(tmp_path / "drafter/training"):
        assert "another dspine train is writing" in train()[2]


def test_a_kill_at_any_write_is_resumed_to_the_same_drafter(train, tmp_path, monkeypatch):
    """Each snapshot is the folder as a kill would leave it, with one file written and not yet in place."""
    fsync, snapshots = os.fsync, []

    def snapshot(descriptor):
        snapshots.append(shutil.copytree(tmp_path / "drafter", tmp_path / f"killed{len(snapshots)}"))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", snapshot)
        patch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(schedule, "_MAX_TASK_OVERHEAD", 1e9)
        train()
    assert sum((folder / "training/checkpoint.safetensors").exists() for folder in snapshots) >= 5
    for folder in snapshots:
        assert train(output=folder.name)[0] == 0
        assert [*contents(folder)] == FILES
        assert contents(folder)["model.safetensors"] == contents(tmp_path / "drafter")["model.safetensors"]


def test_a_run_stored_in_format_1_resumes(train, tmp_path):
    shutil.copytree(ROOT / "tests/data/run-format-1", tmp_path / "drafter")
    assert train("--layers", 1, tokens=300)[0] == 0
    assert report(tmp_path / "drafter")["curve"][0][0] == 1 and report(tmp_path / "drafter")["step"] == 4


def test_a_kept_corpus_is_reused_and_added_to(train, tmp_path):
    kept = "--corpus", tmp_path / "corpus"
    train(*kept)
    before = contents(tmp_path / "corpus")
    assert train(*kept, "--no-injection", output="plain", tokens=1000)[0] == 0
    assert contents(tmp_path / "corpus") == before
    assert not load_file(tmp_path / "plain/model.safetensors")[f"{BRIDGE}feature_write_weights"].any()

    train(*kept, output="more", tokens=3000)
    corpus = Corpus(tmp_path / "corpus")
    assert before.items() < contents(tmp_path / "corpus").items()
    assert len(set(corpus.job_ids)) == len(corpus) and 2950 < corpus.answer_lengths.sum() < 3050
    assert "temperature was 0.0, and is now 1.0" in train(*kept, "--temperature", 1, output="warm")[2]


def test_the_users_files_alone_make_the_corpus(train, tmp_path, questions):
    turns = [{"role": "user", "content": CASES[4]["user"]}, {"role": "assistant", "content": "As logged."}]
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": turns}))
    files = "--prompts", questions, "--conversations", tmp_path / "log.jsonl"
    assert train(*files, "--own-share", 1, "--corpus", tmp_path / "corpus")[0] == 0
    corpus = Corpus(tmp_path / "corpus")
    assert sorted(corpus.example(index).prompt for index in range(len(corpus))) == sorted([*PROMPTS[:3], PROMPTS[4]])
    assert {len(ANSWERS[0]), len("As logged.") + 1} < set(corpus.answer_lengths)


@pytest.mark.parametrize("start", [lambda folder: DRAFTER, as_specforge], ids=["official", "specforge"])
def test_init_starts_from_the_drafter_given(train, tmp_path, start):
    assert train("--init", start(tmp_path / "start"), "--learning-rate", 1e-9)[0] == 0
    assert report(tmp_path / "drafter")["curve"][0][0] == 0
    assert served(tmp_path / "drafter") == pytest.approx(served(DRAFTER), rel=0.03)


@pytest.mark.parametrize("name", ["dspark as specforge", "dspark unshifted as speculators", "dflash as speculators"])
def test_init_takes_a_drafter_in_any_format(train, tmp_path, name):
    start = make_variant(name, tmp_path / "start")
    assert train("--init", start, "--learning-rate", 1e-9)[0] == 0
    assert served(tmp_path / "drafter") == pytest.approx(served(start), rel=0.03)


def test_init_refuses_a_reduced_vocabulary(train, tmp_path):
    assert "draft_vocab_size" in train("--init", make_variant("dflash reduced", tmp_path / "start"))[2]


def test_init_adapts_a_drafter_to_a_changed_target(train, tmp_path):
    def swap(tensors):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            tensors[name] = tensors[name].roll(8, 1)
        for name, tensor in tensors.items():
            if "layers" in name and not re.search("[qk]_norm", name):
                tensors[name] = tensor.roll(8, 0 if re.search("o_proj|down_proj|norm", name) else 1)
        tensors["model.norm.weight"] = tensors["model.norm.weight"].roll(8)

    other = edited(TARGET, tmp_path / "other", weights=swap)  # The same answers, from other hidden states.
    assert train("--target", other, "--init", DRAFTER, tokens=10_000, steps=40)[0] == 0
    assert served(tmp_path / "drafter", other) > 1.3 * served(DRAFTER, other)


def test_a_model_without_a_chat_template_continues_plain_text(train, tmp_path):
    (edited(TARGET, tmp_path / "base") / "chat_template.jinja").unlink()
    assert train("--target", tmp_path / "base")[0] == 0
    assert report(tmp_path / "drafter")["tokens"] > 1400


def test_a_compiled_run_trains_the_same_drafter_and_compiles_only_at_the_start(train, tmp_path, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(any(frame.frame.f_code is Trainer.step.__code__ for frame in inspect.stack(0)))
        return graph

    monkeypatch.setattr(torch, "compile", partial(compile_, backend=backend, fullgraph=True))
    for output in ("compile", "no-compile"):
        assert train(f"--{output}", "--layers", 1, "--block", 5, output=output)[0] == 0
    assert graphs == [False, False]
    assert contents(tmp_path / "compile")["model.safetensors"] == contents(tmp_path / "no-compile")["model.safetensors"]


def test_a_step_that_does_not_compile_runs_eagerly_unless_compiling_was_asked_for(train, monkeypatch, caplog):
    def backend(graph, inputs):
        raise RuntimeError("Python.h is missing")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(hyperparameters, "_MIN_STEPS_TO_COMPILE", 1)
    assert train("--layers", 1, tokens=300)[0] == 0
    assert "could not be compiled, and runs eagerly" in caplog.text
    assert "Python.h is missing" in train("--layers", 1, "--compile", output="asked", tokens=300)[2]


def test_a_target_that_never_answers_is_not_asked_for_ever(train, tmp_path):
    (edited(TARGET, tmp_path / "mute") / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [*range(272)]})
    )
    assert "the target gives no answers" in train("--target", tmp_path / "mute")[2]


def test_a_drafter_that_cannot_fit_is_refused_before_the_corpus_is_written(train, monkeypatch):
    monkeypatch.setattr(hyperparameters, "host_memory", lambda: 10**7)
    assert "lower layers, block or max_seq_len" in train()[2]


def test_batches_that_memory_makes_smaller_are_accumulated(train, tmp_path, monkeypatch):
    monkeypatch.setattr(hyperparameters, "host_memory", lambda: 10**9)
    train(steps=3)
    assert report(tmp_path / "drafter")["batches"] == 9


def test_a_run_that_diverges_says_so_and_saves_no_drafter(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "_hidden_states", lambda self, index, real=Trainer._hidden_states: real(self, index) * float("nan")
        )
        assert "training diverged at step 9" in train(steps=12)[2]
    assert not (tmp_path / "drafter/config.json").exists()
    # The corpus is kept for the lower rate that the error asks for.
    monkeypatch.setattr(DataGenerator, "generate", None)
    assert train("--learning-rate", 1e-4, steps=12)[0] == 0


@pytest.mark.parametrize(
    "arguments",
    [
        *(("--time", text) for text in ("30", "0s", "-1m", "soon")),
        ("--block", 17),
        ("--own-share", 0.5),
        ("--max-seq-len", 1025),
        ("--max-seq-len", 40),
        ("--max-tokens", 1024),
        ("--learning-rate", "nan"),
        ("--layers", 2, "--init", DRAFTER),
        ("--device", "tpu"),
        ("--thinking",),
    ],
)
def test_a_bad_option_is_named(train, tmp_path, arguments):
    status, _, err = train(*arguments)
    assert status and arguments[0][2:].replace("-", "_") in err.replace("-", "_")
    assert not (tmp_path / "drafter").exists()


def test_two_ranks_share_the_data_generation_and_train_as_one(tmp_path):
    """Each rank saves its own last weights, which must not have drifted apart."""
    (tmp_path / "rank.py").write_text(
        "import os, sys\n"
        "from safetensors.torch import save_file\n"
        "from dspine_trt.cli import main\n"
        "from dspine_trt.train.trainer import Trainer\n"
        "step = Trainer.step\n"
        "def recording(self, *arguments):\n"
        "    result = step(self, *arguments)\n"
        "    save_file({k: v.contiguous() for k, v in self.weights.official().items()}, os.environ['RANK'])\n"
        "    return result\n"
        "Trainer.step = recording\n"
        "sys.exit(main())\n"
    )
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    options = "--output", "drafter", "--corpus", "corpus", "--tokens=6000", "--steps=30", "--device=cpu"
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "plugins", "runtime", "build"))
    done = subprocess.run(
        [sys.executable, *launch, "--local-addr=127.0.0.1", "rank.py", "train", "--target", TARGET, *options],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Trained") == 1
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()
    assert report(tmp_path / "drafter")["batches"] == 60
    assert {job % 2 for job in Corpus(tmp_path / "corpus").job_ids} == {0, 1}
    assert served(tmp_path / "drafter") > 1.2
