"""The conformance kit: a tiny trained pair, and its right answers."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.layers.quantization import as_matrix
from dspine_runtime.loader.load import load_engine
from dspine_runtime.loader.resolve import resolve_config
from dspine_runtime.models.drafters.block import ContextGraph
from dspine_runtime.models.drafters.registry import make_block_graph
from dspine_runtime.spec_decode.block_drafter import Backend
from dspine_trt import LLM

ROOT = Path(__file__).parents[2]
KIT = ROOT / "tests/data/conformance"
TARGET, DRAFTER = KIT / "target", KIT / "dspine"
CASES = [json.loads(line) for line in (KIT / "expected.jsonl").read_text(encoding="utf-8").splitlines()]
PROMPTS = [case["prompt_token_ids"] for case in CASES]
ANSWERS = [case["token_ids"] for case in CASES]
ACCEPTED = [[round_["accepted"] for round_ in case["rounds"]["dspine"]] for case in CASES]
EXPECTED = load_file(KIT / "expected.safetensors")
J, J_ANSWER = PROMPTS[0], ANSWERS[0]
END_TOKENS = (258, 256)


def open_kit(target=TARGET, draft=DRAFTER, **options):
    return LLM(target, draft, **{"device": "cpu", "max_batch_size": 8} | options)


def kit_engine(target=TARGET, draft=DRAFTER, **options):
    options = {"device": "cpu", "max_batch_size": 8, "speculation": "chain"} | options
    checkpoints = Checkpoints.open(target, draft)
    return load_engine(checkpoints, resolve_config(checkpoints, **options))[0]


def asked(text):
    return [{"role": "user", "content": text}]


def ids(result):
    return result.outputs[0].token_ids


def edited(source, folder, config=None, weights=None):
    """A copy of a model. `config` and `weights` change its settings and its tensors in place."""
    shutil.copytree(source, folder)
    if config:
        values = json.loads((folder / "config.json").read_text())
        config(values)
        (folder / "config.json").write_text(json.dumps(values))
    if weights:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        weights(tensors)
        save_file(tensors, folder / "model.safetensors")
    return folder


def blurred(folder, noise, extra_rows):
    """The target with noise in its weights, and with rows past the tokenizer's end."""

    def blur(weights):
        generator = torch.Generator().manual_seed(0)
        for name, x in weights.items():
            weights[name] = x + (noise * x.float().std() * torch.randn(x.shape, generator=generator)).to(x.dtype)
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            weights[name] = torch.cat((weights[name], 9 * weights[name][:extra_rows]))

    return edited(TARGET, folder, lambda config: config.update(vocab_size=272 + extra_rows), blur)


def resized(folder, vocabulary):
    """The target with another vocabulary. It never writes a token that was added or dropped."""

    def resize(weights):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            unused_rows = weights[name][-1:].expand(vocabulary, -1)
            weights[name] = torch.cat((weights[name], unused_rows))[:vocabulary].clone()

    return edited(TARGET, folder, lambda config: config.update(vocab_size=vocabulary), resize)


def check_draft(case, round_, candidates, transitions, atol=1e-3):
    """One request's block against the authors' tensors."""
    name = f"dspine.case{case}.round{round_}"
    assert candidates.tolist() == EXPECTED[f"{name}.candidates"].tolist()
    torch.testing.assert_close(transitions.cpu(), EXPECTED[f"{name}.transitions"], atol=atol, rtol=0)


def record_calls(owner, method):
    """Return a list that collects the tensors which each call of a method returns."""
    original, results = getattr(owner, method), []

    def recording(*arguments):
        result = original(*arguments)
        results.append([tensor.clone() for tensor in result if isinstance(tensor, torch.Tensor)])
        return result

    setattr(owner, method, recording)
    return results


def record_drafts(engine):
    """Each round's candidates and transitions."""
    return record_calls(engine.executor.drafter.block, "draft")


def unpacked_drafter(engine, wrap, draft=DRAFTER):
    """Give an engine's drafter `wrap` of each graph, in the plain form that can be traced."""
    block = engine.executor.drafter.block
    read = Checkpoints.open(TARGET, draft).draft.files.reader(torch.device("cpu"), torch.float32)
    block.backend = Backend("test", *(wrap(graph(block.config, read)) for graph in (ContextGraph, make_block_graph)))
    block.tables = block.tables._replace(search=as_matrix(block.tables.head, block.config.decoder.quantization))


def with_thinking(folder):
    """The target, with a template that takes `enable_thinking` as Qwen3's does."""
    closing = "{% if enable_thinking is false %}<think></think>{% endif %}"
    template = (TARGET / "chat_template.jinja").read_text() + closing
    (edited(TARGET, folder) / "chat_template.jinja").write_text(template)
    return folder


def as_specforge(folder, edit=lambda tensors: None):
    """The drafter, with the names and the config that SpecForge saves."""

    def config(values):
        options = values["dflash_config"]
        bridge, top_k = (
            options["selected_prefix_code_bridge"],
            options["selected_prefix_last_write_refine"]["head_topk"],
        )
        values["dspine_config"] = {"transfer_rank": bridge["code_size"], "message_size": bridge["rank"], "top_k": top_k}
        values["dflash_config"] = {name: options[name] for name in ("target_layer_ids", "mask_token_id")}
        values["architectures"] = ["DSpineDraftModel"]

    def weights(tensors):
        official = [name for name in tensors if name.startswith("selected_prefix") or name.endswith("_version")]
        old = {name.removeprefix("selected_prefix_bridge."): tensors.pop(name) for name in official}
        reads = [*old["early_read_weights"], old["read_weight"]]
        for layer, (read, write) in enumerate(zip(reads, old["feature_write_weights"], strict=True)):
            tensors[f"injection.readouts.{layer}.weight"] = read.clone()
            tensors[f"injection.writes.{layer}.weight"] = write.clone()
        for new, name in (("message", "prev"), ("receiver_gate", "gate"), ("predecessor_gate", "predecessor_gate")):
            tensors[f"injection.{new}.weight"] = old[f"{name}.weight"]
        tensors |= {"injection.bias": old["gate.bias"], "transfer_codes": old["codebook"]}
        tensors["transfer_ready"] = torch.tensor(True)
        edit(tensors)

    return edited(DRAFTER, folder, config, weights)
