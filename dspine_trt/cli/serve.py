"""`dspine serve`."""

import os
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from dspine_build.triton_repository import NAME, write_model
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.errors import check_integer
from dspine_runtime.options import settle
from dspine_runtime.remote.link import is_loopback

from ..defaults import public_name, with_defaults
from ..llm import LLM
from ..serve.options import LendingOptions, ServiceOptions
from ..serve.triton.launcher import launch
from .arguments import ENGINE, LENDING, MODEL, OPENAI, SERVICE, TRITON, given


def run(arguments: Namespace) -> None:
    options, engine = ServiceOptions(**given(arguments, SERVICE)), given(arguments, MODEL, ENGINE)
    check_integer("port", arguments.port, 0, 65535)
    check_integer("drain_seconds", arguments.drain_seconds, 0)
    if others := [*given(arguments, OPENAI if arguments.triton else TRITON)]:
        raise ValueError(f"{others[0]} {'cannot be used with' if arguments.triton else 'needs'} --triton")
    if (api_key := os.environ.get("DSPINE_API_KEY") if arguments.api_key is None else arguments.api_key) == "":
        raise ValueError("api_key is empty")
    if arguments.triton and api_key:
        raise ValueError("DSPINE_API_KEY is set, but Triton would not check it; unset it")
    lending = _lending(arguments, api_key)
    if arguments.triton:
        return _triton(arguments, engine)
    from ..serve.openai.server import serve

    model = arguments.served_model_name or public_name(str(with_defaults(arguments.model, None)[0]))
    address = arguments.host, arguments.port
    serve(
        partial(LLM, **engine),
        options,
        *address,
        model=model,
        api_key=api_key,
        drain=arguments.drain_seconds,
        lending=lending,
    )


def _lending(arguments: Namespace, api_key: str | None) -> LendingOptions | None:
    options = given(arguments, LENDING)
    if not arguments.lend:
        if options:
            raise ValueError(f"{next(iter(options))} needs --lend")
        return None
    if arguments.triton:
        raise ValueError("lend cannot be used with --triton")
    if not (api_key or is_loopback(arguments.host)):
        raise ValueError(f"lend on {arguments.host}, which is beyond loopback, needs an API key")
    return LendingOptions(**options)


def _triton(arguments: Namespace, engine: dict[str, Any]) -> None:
    """The options are checked here first, where an error is one line."""
    models = {name: engine.pop(name) for name in MODEL if name in engine}
    checkpoints = Checkpoints.open(*with_defaults(models.get("model"), models.get("draft"), engine.get("remote_draft")))
    batch = settle(checkpoints, **engine).sizes["max_batch_size"]
    models = {name: path.resolve() if (path := Path(x).expanduser()).exists() else x for name, x in models.items()}
    ports = {"http": arguments.port, "grpc": arguments.grpc_port, "metrics": arguments.metrics_port}
    for offset, (name, port) in enumerate(ports.items()):
        ports[name] = check_integer(f"the {name} port", arguments.port + offset if port is None else port, 1, 65535)
    device, instances = engine.pop("device", "auto"), 1 if arguments.instances is None else arguments.instances
    with tempfile.TemporaryDirectory(prefix="dspine-") as scratch:
        settings = models | engine | given(arguments, SERVICE) | {"max_batch_size": batch}
        write_model(Path(scratch, "models"), settings, device=device, instances=check_integer("instances", instances))
        listening = ", ".join(f"{name} on port {port}" for name, port in ports.items())
        print(f"Starting Triton with the model {NAME} at {arguments.host}: {listening}", file=sys.stderr, flush=True)
        launch(Path(scratch, "models"), Path(scratch), arguments.host, ports, arguments.drain_seconds)
