"""A bundle's TensorRT engines: building their plans, and comparing them with the reference."""

from dataclasses import dataclass
from pathlib import Path

import torch

from dspine_plugins.operator import PLUGIN_VERSION
from dspine_runtime.backends.pytorch import torch_backend
from dspine_runtime.backends.selector import open_engines
from dspine_runtime.checkpoints.bundle import Bundle, TrtEngines
from dspine_runtime.checkpoints.files import ModelFiles
from dspine_runtime.checkpoints.target import TargetCheckpoint
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.models.drafters.registry import make_tables
from dspine_runtime.utils.device import architecture, dtype_name

from .graphs import block_graph, context_graph, max_cache_tokens
from .toolchain import Toolchain


@dataclass(frozen=True)
class EngineBuild:
    """Everything that building one drafter's TensorRT engines needs. It holds no weights between steps."""

    toolchain: Toolchain
    config: BlockConfig  # The drafter's config, already set to the draft precision to build.
    draft: ModelFiles
    dtype: torch.dtype
    limits: dict[str, int]

    def write_plan(self, graph: str, path: Path) -> None:
        describe = {"context": context_graph, "block": block_graph}[graph]
        path.parent.mkdir(exist_ok=True)
        read = self.draft.reader(self.toolchain.device, self.dtype)
        self.toolchain.build_plan(describe(self.config, read, self.limits), path)

    def describe(self) -> TrtEngines:
        return TrtEngines(
            library=self.toolchain.tensorrt.name,
            version=self.toolchain.tensorrt.version,
            plugins=PLUGIN_VERSION,
            architecture=self.toolchain.architecture,
            dtype=dtype_name(self.dtype),
            draft_precision=self.config.precision,
            max_cache_tokens=max_cache_tokens(self.config, self.limits),
        )

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda" and self.toolchain.architecture == architecture(device)

    def compare(self, bundle: Bundle, target: TargetCheckpoint, device: torch.device) -> str:
        """Raise BuildError unless the engines match the reference. Only the target's embedding and head are read."""
        embedding, head = map(target.files.reader(device, self.dtype), (target.embedding_name, target.head_name))
        read = self.draft.reader(device, self.dtype)
        tables = make_tables(self.config, read, head)
        modules = torch_backend(self.config, read)
        return str(open_engines(bundle, self.toolchain.backend, self.config, modules, embedding, tables).parity)
