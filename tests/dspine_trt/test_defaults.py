"""Finding the packaged drafter."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from dspine_runtime.checkpoints.files import ModelFiles
from dspine_trt.defaults import DRAFTER, DRAFTER_NAME, TARGET, with_defaults
from tests.support import kit


@pytest.mark.hub
def test_a_local_copy_of_the_default_target_gets_the_packaged_drafter():
    folder = snapshot_download(TARGET, allow_patterns=["config.json", "model.safetensors"])
    assert with_defaults(folder, None) == (folder, DRAFTER)
    assert with_defaults(folder, None, remote_draft="localhost:1") == (folder, None)


def test_another_model_gets_it_only_by_name(tmp_path, monkeypatch):
    assert with_defaults(kit.TARGET, None) == (kit.TARGET, None)
    assert with_defaults(tmp_path, None) == (tmp_path, None)
    assert with_defaults(kit.TARGET, DRAFTER_NAME) == (kit.TARGET, DRAFTER)
    monkeypatch.chdir(tmp_path)
    (tmp_path / DRAFTER_NAME).mkdir()
    assert with_defaults(kit.TARGET, DRAFTER_NAME) == (kit.TARGET, DRAFTER_NAME)


def test_a_fingerprint_reads_only_first_rows_and_accepts_an_empty_tensor(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    (tmp_path / "config.json").write_text("{}")
    save_file({"large": torch.zeros(4096, 1024), "empty": torch.zeros(0)}, tmp_path / "model.safetensors")
    files = ModelFiles(tmp_path)
    before = bytes_read()
    assert len(files.fingerprint()) == 32
    assert bytes_read() - before < 4e6
