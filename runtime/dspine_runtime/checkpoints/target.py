"""Qwen3, Qwen2 and Llama checkpoints."""

from dataclasses import dataclass

from .decoder import DecoderConfig, read_decoder
from .files import ModelFiles, Shapes
from .settings import Settings

ARCHITECTURES = {"Qwen3ForCausalLM": "qwen3", "Qwen2ForCausalLM": "qwen2", "LlamaForCausalLM": "llama"}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class TargetConfig:
    decoder: DecoderConfig
    tied: bool
    max_positions: int

    @classmethod
    def read(cls, config: Settings) -> "TargetConfig":
        names = config.get("architectures", list)
        if len(names) != 1 or str(names[0]) not in ARCHITECTURES:
            config.refuse("architectures", f"is {names}, but a target must be one of {', '.join(ARCHITECTURES)}")
        config.require("model_type", ARCHITECTURES[names[0]])
        decoder = read_decoder(config, ARCHITECTURES[names[0]])
        positions = max(config.positive("max_position_embeddings"), decoder.rope.reach)
        return cls(decoder, config.get("tie_word_embeddings", bool, False), positions)

    def tensor_shapes(self) -> Shapes:
        table = self.decoder.vocabulary, self.decoder.hidden
        return self.decoder.tensor_shapes("model.") | {EMBEDDING: table} | ({} if self.tied else {HEAD: table})


class TargetCheckpoint:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.config = TargetConfig.read(self.files.config)
        self.generation = Settings.read(self.files.folder / "generation_config.json", optional=True)
        declared = self.generation if "eos_token_id" in self.generation else self.files.config
        self.end_tokens = declared.integers("eos_token_id", [])
        if not all(0 <= token < self.config.decoder.vocabulary for token in self.end_tokens):
            declared.refuse("eos_token_id", f"lies outside the vocabulary of {self.config.decoder.vocabulary}")

    def check_weights(self) -> None:
        decoder, required = self.config.decoder, self.config.tensor_shapes()
        stale = (f"model.layers.{layer}.self_attn.rotary_emb.inv_freq" for layer in range(decoder.layers))
        optional = {HEAD: required[EMBEDDING], **dict.fromkeys(stale, (decoder.head_dim // 2,))}
        fp8 = [name for name in required if name.endswith("_proj.weight") and decoder.stored]
        optional |= {name.removesuffix("weight") + "input_scale": (1,) for name in fp8}
        self.files.check(required, optional, set(fp8))

    @property
    def head_name(self) -> str:
        """Some tied checkpoints store the head anyway. As in Transformers, it is used if it differs."""
        files = self.files
        shared = self.config.tied and (HEAD not in files or files.tensor(HEAD).equal(files.tensor(EMBEDDING)))
        return EMBEDDING if shared else HEAD
