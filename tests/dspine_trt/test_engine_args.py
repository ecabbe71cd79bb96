"""`LLM`, the commands and the Triton model take their options from `EngineArgs`."""

import inspect
import pydoc
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from dspine_runtime.loader.engine_args import EngineArgs
from dspine_trt import LLM
from dspine_trt.cli.arguments import ENGINE, MODEL, given
from dspine_trt.cli.parsers import dspine_parser
from dspine_trt.serve.triton.settings import read_settings


def test_help_shows_each_option_of_llm():
    parameters = inspect.signature(LLM).parameters
    assert parameters == inspect.signature(EngineArgs).parameters
    positional = [name for name, parameter in parameters.items() if parameter.kind != parameter.KEYWORD_ONLY]
    assert positional == ["model", "draft"]
    text = pydoc.plain(pydoc.render_doc(LLM))
    assert all(option.metadata["help"] in text for option in fields(EngineArgs))


def test_an_unknown_option_is_refused_by_name_before_anything_is_loaded():
    with pytest.raises(TypeError, match="max_batch_sise"):
        LLM("no/such/folder", max_batch_sise=2)


def test_each_option_is_a_flag_of_its_type():
    assert list(MODEL | ENGINE) == EngineArgs.names()
    flags = ["--model", "7", "--device", "cpu", "--max-seq-len", "64", "--no-copy-drafts"]
    options = given(dspine_parser().parse_args(["serve", *flags]), MODEL, ENGINE)
    assert options == {"model": "7", "device": "cpu", "max_seq_len": 64, "copy_drafts": False}


def test_each_option_is_a_parameter_of_the_triton_model(tmp_path):
    names = set(EngineArgs.names()) - {"device", "max_batch_size"}
    config = {
        "model_transaction_policy": {"decoupled": True},
        "max_batch_size": 2,
        "parameters": {name: {"string_value": "text"} for name in names},
    }
    assert read_settings(config, tmp_path) == dict.fromkeys(names, "text") | {"max_batch_size": 2}


def test_each_option_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in EngineArgs.names() if f"`{name}`" not in manual] == []


def test_the_parsers_import_neither_torch_nor_numpy():
    code = "import sys, dspine_trt.cli; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
