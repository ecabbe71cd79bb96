"""`dspine serve`."""

import os
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from dspine_build.triton_repository import NAME, write_model
from dspine_runtime.engine.remote.client import is_loopback
from dspine_runtime.loader.engine_args import PATH_OPTIONS, EngineArgs
from dspine_runtime.loader.resolve import resolve_config
from dspine_runtime.utils.errors import check_integer
from dspine_trt.defaults import choose_model, open_checkpoints, public_name
from dspine_trt.llm import LLM
from dspine_trt.serve.options import DraftServerOptions, HttpOptions, ServiceOptions
from dspine_trt.serve.triton.launcher import launch

from .arguments import DRAFT_SERVER, ENGINE, MODEL, OPENAI, SERVICE, TRITON, given


def run(arguments: Namespace) -> None:
    options = ServiceOptions(**given(arguments, SERVICE))
    engine = given(arguments, MODEL, ENGINE)
    check_integer("port", arguments.port, 0, 65535)
    check_integer("drain_seconds", arguments.drain_seconds, 0)
    if others := list(given(arguments, OPENAI if arguments.triton else TRITON)):
        raise ValueError(f"{others[0]} {'cannot be used with' if arguments.triton else 'needs'} --triton")
    api_keys = _api_keys(arguments)
    draft_options = _draft_server_options(arguments, api_keys)
    if arguments.triton:
        return _triton(arguments, engine)
    from dspine_trt.serve.openai.server import serve

    source = choose_model(arguments.model, arguments.adapter)
    model = arguments.served_model_name or public_name(str(source))
    read_seconds = HttpOptions.read_seconds if arguments.read_seconds is None else arguments.read_seconds
    http = HttpOptions(model, api_keys, read_seconds, arguments.drain_seconds)
    serve(partial(LLM, **engine), options, http, arguments.host, arguments.port, draft_options)


def _api_keys(arguments: Namespace) -> list[str]:
    """Return the API keys that `--api-key` gives, or else those in the environment."""
    keys = arguments.api_key or []
    if keys and arguments.triton:
        raise ValueError("api_key cannot be used with --triton")
    if not keys:
        keys = _api_keys_from_environment(for_triton=arguments.triton)
    if "" in keys:
        raise ValueError("api_key is empty")
    return keys


def _api_keys_from_environment(*, for_triton: bool) -> list[str]:
    keys = []
    for name in ("DSPINE_API_KEY", "DSPINE_API_KEYS"):
        value = os.environ.get(name)
        if value is None:
            continue
        if for_triton:
            raise ValueError(f"{name} is set, but Triton would not check it; unset it")
        keys += [value] if name == "DSPINE_API_KEY" else [key.strip() for key in value.split(",")]
    return keys


def _draft_server_options(arguments: Namespace, api_keys: list[str]) -> DraftServerOptions | None:
    options = given(arguments, DRAFT_SERVER)
    if not arguments.lend:
        if options:
            raise ValueError(f"{next(iter(options))} needs --lend")
        return None
    if arguments.triton:
        raise ValueError("--lend cannot be used with --triton")
    if not (api_keys or is_loopback(arguments.host)):
        raise ValueError(f"--lend on {arguments.host}, which is beyond loopback, needs an API key")
    return DraftServerOptions(**options)


def _triton(arguments: Namespace, engine: dict[str, Any]) -> None:
    """Write a temporary model repository, and run Triton on it.

    The options are checked here first, so that a mistake gives one line and not Triton's log.
    """
    checkpoints = open_checkpoints(EngineArgs(**engine))
    _ = checkpoints.target.tokenizer
    models = {name: engine.pop(name) for name in MODEL if name in engine}
    batch = resolve_config(checkpoints, **engine).sizes["max_batch_size"]
    for name, source in models.items():
        path = Path(source).expanduser()
        if name in PATH_OPTIONS and path.exists():  # Triton runs in another folder, so it needs absolute paths.
            models[name] = path.resolve()
    ports = {"http": arguments.port, "grpc": arguments.grpc_port, "metrics": arguments.metrics_port}
    for offset, (name, port) in enumerate(ports.items()):
        ports[name] = check_integer(f"the {name} port", arguments.port + offset if port is None else port, 1, 65535)
    device = engine.pop("device", "auto")
    instances = 1 if arguments.instances is None else arguments.instances
    with tempfile.TemporaryDirectory(prefix="dspine-") as scratch:
        settings = models | engine | given(arguments, SERVICE) | {"max_batch_size": batch}
        write_model(Path(scratch, "models"), settings, device=device, instances=check_integer("instances", instances))
        listening = ", ".join(f"{name} on port {port}" for name, port in ports.items())
        print(f"Starting Triton with the model {NAME} at {arguments.host}: {listening}", file=sys.stderr, flush=True)
        launch(Path(scratch, "models"), Path(scratch), arguments.host, ports, arguments.drain_seconds)
