"""Running the app under uvicorn."""

import contextlib
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn

from ...llm import LLM
from ..lending import Lender
from ..options import LendingOptions, ServiceOptions
from ..service import Service
from .app import create_app
from .prometheus import PrometheusSink


def serve(
    load: Callable[[], LLM],
    options: ServiceOptions,
    host: str,
    port: int,
    *,
    model: str,
    api_key: str | None,
    drain: int,
    lending: LendingOptions | None = None,
) -> None:
    """The port is taken before the model loads, and answers only once it is warm."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            listener.bind((host, port))
        except OSError as error:
            raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        with contextlib.closing(Service(load(), options, sink := PrometheusSink())) as service:
            app = create_app(service, sink, model, api_key, Lender(service.llm, lending) if lending else None)
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain))
            signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again once it has drained.
            listener.listen()
            address = f"[{host}]" if ":" in host else host
            print(f"Serving {model} at http://{address}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
            server.run([listener])
