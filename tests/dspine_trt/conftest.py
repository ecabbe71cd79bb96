import io
import sys

import pytest

from dspine_trt.cli import main
from tests.support.kit import CASES


@pytest.fixture
def dspine(capsys, monkeypatch):
    def call(*arguments, stdin=b"", program=main):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            status = program([str(argument) for argument in arguments])
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def questions(tmp_path):
    (tmp_path / "questions.txt").write_text("\n".join(case["user"] for case in CASES[:3]), encoding="utf-8")
    return tmp_path / "questions.txt"
