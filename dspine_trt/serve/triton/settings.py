"""The model's options, which `config.pbtxt` gives as text."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from dspine_runtime.loader.engine_args import PATH_OPTIONS, EngineArgs
from dspine_trt.serve.options import ServiceOptions


def read_settings(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the `EngineArgs` and `ServiceOptions` that a config sets, by name.

    A path may be relative to `folder`, which holds the config.
    """
    if not config.get("model_transaction_policy", {}).get("decoupled"):
        raise ValueError("config.pbtxt must keep model_transaction_policy decoupled")
    known = set(EngineArgs.names()) | {field.name for field in fields(ServiceOptions)}
    known -= {"device", "max_batch_size"}  # Triton has fields of its own for these two.
    settings = {"max_batch_size": config["max_batch_size"]}
    for name, value in config.get("parameters", {}).items():
        text = value["string_value"]
        if name in PATH_OPTIONS:
            settings[name] = folder / text if (folder / text).exists() else text
        elif name == "revision":  # It stays text even if it is all digits.
            settings[name] = text
        elif name in known:
            settings[name] = _parse_value(text)
        elif not name.isupper():  # Upper-case parameters belong to Triton's Python backend.
            raise ValueError(f"config.pbtxt: {name} is not a parameter of this model")
    return settings


def _parse_value(text: str) -> Any:
    """Read a number or a boolean. Anything else stays text."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text
