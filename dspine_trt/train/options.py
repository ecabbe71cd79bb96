"""The options of `dspine train`."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields

from dspine_runtime.config.drafters.dspine import MAX_BLOCK
from dspine_runtime.utils.errors import check_choice, check_integer, check_number
from dspine_trt.defaults import public_name

METHODS = ("dspine", "dspark", "dflash")
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(s|m|h|d)(?:ec(?:ond)?|in(?:ute)?|(?:ou)?r|ay)?s?\s*"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PATH_OPTIONS = ("target", "adapter", "chat_template", "output", "prompts", "conversations", "corpus", "init")
# Each entry holds an option's minimum and, if it has one, its maximum.
_INTEGER_RANGES = {
    "max_tokens": (2,),
    "tokens": (1,),
    "steps": (1,),
    "layers": (1, 64),
    "block": (2, MAX_BLOCK),
    "seed": (0, 2**31 - 1),
}
_NUMBER_RANGES = {"own_share": (0.001, 1), "temperature": (0, 10), "learning_rate": (1e-9, 1)}


@dataclass(frozen=True)
class TrainOptions:
    """The options as the user gave them, checked one by one. `Hyperparameters` chooses a value where one is None."""

    target: str
    output: str
    prompts: Sequence[str] = ()
    conversations: Sequence[str] = ()
    revision: str | None = None
    adapter: str | None = None
    chat_template: str | None = None
    own_share: float | None = None
    corpus: str | None = None
    max_tokens: int | None = None
    max_seq_len: int | None = None
    temperature: float = 0.0
    thinking: bool | None = None
    time: str | None = None
    tokens: int | None = None
    steps: int | None = None
    method: str | None = None
    init: str | None = None
    layers: int | None = None
    block: int | None = None
    injection: bool = True
    learning_rate: float | None = None
    seed: int = 0
    device: str = "auto"
    compile: bool | None = None

    def __post_init__(self) -> None:
        for check, ranges in ((check_integer, _INTEGER_RANGES), (check_number, _NUMBER_RANGES)):
            for name, bounds in ranges.items():
                value = getattr(self, name)
                if value is not None:
                    check(name, value, *bounds)
        if self.method is not None:
            check_choice("method", self.method, METHODS)
            if self.method != "dspine" and not self.injection:
                raise ValueError(f"injection applies to method dspine, not {self.method}")
        if self.time is not None and not self.seconds:
            raise ValueError(f"time must be a duration such as 90s, 30m or 1h30m, not {self.time!r:.40}")
        if self.own_share is not None and not (self.prompts or self.conversations):
            raise ValueError("own_share needs prompts or conversations")
        if self.init and (self.layers or not self.injection):
            name = "layers" if self.layers else "injection"
            raise ValueError(f"{name} cannot be changed with init, which keeps the drafter's architecture")

    @property
    def seconds(self) -> float | None:
        """The `time` option in seconds, or None if it is unset or is not a duration."""
        text = (self.time or "").strip().lower()
        if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
            return None
        return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_DURATION_PART, text))

    def command(self) -> str:
        """Return the command line for the model card. It shows the names of local files, and not their paths."""
        arguments = ["dspine", "train"]
        for field in fields(self):
            value = getattr(self, field.name)
            flag = field.name.replace("_", "-")
            if value == field.default or value == []:
                continue
            if isinstance(value, bool):
                arguments.append(f"--{flag}" if value else f"--no-{flag}")
                continue
            values = list(value) if isinstance(value, list | tuple) else [str(value)]
            if field.name in _PATH_OPTIONS:
                values = [public_name(path) for path in values]
            arguments += [f"--{flag}", *values]
        return shlex.join(arguments)
