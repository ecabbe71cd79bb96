"""A drafter of every block family for the kit's target, and the spec's arithmetic for them in plain float64."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from .formats import as_specforge_dspark, as_speculators, reduced_tensors
from .kit import ANSWERS, KIT, TARGET, edited

DFLASH, DSPARK = KIT / "dflash", KIT / "dspark"
VARIANTS = (
    *("dflash", "dflash sliding", "dflash shifted", "dflash reduced", "jetspec", "deepspec dflash"),
    *("dspark", "dspark gated", "dspark rnn", "dspark unshifted", "dspark reduced", "dflash2", "dflash2 shifted"),
)
FORMATS = {"specforge": as_specforge_dspark, "speculators": as_speculators}
KEPT_TOKENS = torch.tensor(sorted({*range(1, 272, 3), *(token for answer in ANSWERS for token in answer)}))
"""A reduced vocabulary, which holds every token of the kit's answers."""


def make_variant(name, folder, kept_tokens=KEPT_TOKENS):
    """The kit's trained drafters, given the settings and the random tensors that the variant adds.

    A name such as "dspark rnn as speculators" also saves the variant in one of `FORMATS`.
    """
    name, _, saved_as = name.partition(" as ")
    if saved_as:
        return FORMATS[saved_as](make_variant(name, folder.with_name(f"{folder.name}-source"), kept_tokens), folder)
    generator = torch.Generator().manual_seed(0)

    def noise(*shape, scale):
        return (scale * torch.randn(shape, generator=generator)).bfloat16()

    def projection(name, *shape):
        return {
            f"markov_head.{name}.weight": noise(*shape, scale=0.1),
            f"markov_head.{name}.bias": noise(shape[0], scale=1),
        }

    sliding = {"use_sliding_window": True, "sliding_window": 24}
    source, settings, tensors, dropped = DSPARK if "dspark" in name or "deepspec" in name else DFLASH, {}, {}, ()
    if name == "dflash sliding":
        settings = sliding | {"layer_types": ["sliding_attention", "full_attention"]}
    elif name == "jetspec":
        settings = {"dflash_config": {"causal_head": True, "target_layer_ids": [0, 2], "mask_token_id": 271}}
    elif name.endswith("reduced"):
        settings = {"draft_vocab_size": len(kept_tokens)}
        # The head is scaled, so that it can be told from the target's.
        tensors = reduced_tensors(load_file(source / "model.safetensors"), kept_tokens, scale=1.125)
    elif name == "deepspec dflash":
        settings, dropped = {"markov_rank": 0, "enable_confidence_head": False}, ("markov_head", "confidence_head")
        settings["target_layer_ids"] = [-1, 2]
    elif name == "dspark gated":
        settings = {"markov_head_type": "gated", "confidence_head_with_markov": False}
        tensors = projection("gate_proj", 16, 112) | {"confidence_head.proj.weight": noise(1, 96, scale=0.1)}
    elif name == "dspark rnn":
        settings, tensors = {"markov_head_type": "rnn"}, projection("joint_proj", 48, 128)
    elif name.startswith("dflash2"):
        options = {
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 12,
            "selector_top_k": 8,
            "block_size": 8,
        }
        if name != "dflash2 plain":  # Speculators has no keys for these.
            options |= {"input_embedding_scale": 1.2, "output_multiplier": 0.9, "final_logit_softcapping": 20.0}
        settings = sliding | {"architectures": ["DFlash2DraftModel"], "layer_types": ["sliding_attention"] * 2}
        settings |= {
            "block_size": None,
            "is_causal": False,
            "dflash_config": options | {"target_layer_ids": [0, 2], "mask_token_id": 271},
        }
        for conv in (f"layers.{layer}.{side}_conv" for layer in (0, 1) for side in ("attention", "mlp")):
            tensors[f"{conv}.base_kernel"] = noise(2, 2, 96, scale=0.1) + torch.tensor([[1], [0]])
            tensors[f"{conv}.kernel_projection.weight"] = noise(24, 96, scale=0.01)
        for side in ("predecessor", "successor"):
            tensors[f"candidate_selector.{side}_codebook"] = noise(272, 12, scale=0.3)
        tensors["candidate_selector.hidden_projection.weight"] = noise(12, 96, scale=0.1)
    if name.endswith("shifted"):
        settings["sample_from_anchor"] = not name.endswith("unshifted")

    def change(weights):
        for key in [key for key in weights if key.startswith(dropped)]:
            del weights[key]
        weights |= tensors

    return edited(source, folder, lambda config: config.update(settings), change)


class PlainDrafter:
    """One request, no cache, and nothing from the package."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.options = self.config | self.config.get("dflash_config", {})
        self.w = {name: x.double() for name, x in load_file(folder / "model.safetensors").items()}
        target = load_file(TARGET / "model.safetensors")
        self.embedding, self.head = target["model.embed_tokens.weight"].double(), target["lm_head.weight"].double()
        self.kept = torch.ones(len(self.head), dtype=torch.bool)
        if "t2d" in self.w:
            self.kept = self.w["t2d"].bool()
            for name in {"lm_head.weight", "markov_head.markov_w2.weight"} & self.w.keys():
                rows = self.w[name]
                self.w[name] = rows.new_zeros(len(self.kept), rows.shape[1]).index_put((self.kept,), rows)
            self.head = self.w["lm_head.weight"]

    def norm(self, x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.w[f"{name}.weight"]

    def project(self, x, name):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def attention(self, u, context, layer):
        name, n = f"layers.{layer}.self_attn", len(context)
        both, positions = torch.cat((context, u)), torch.arange(n + len(u))

        def turned(x, at):
            angle = (at[:, None] * 1e6 ** -(torch.arange(16).double() / 16))[:, None]
            a, b = x.chunk(2, -1)
            return torch.cat((a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()), -1)

        q = turned(self.norm(self.project(u, f"{name}.q_proj").view(-1, 4, 32), f"{name}.q_norm"), positions[n:])
        k = turned(self.norm(self.project(both, f"{name}.k_proj").view(-1, 2, 32), f"{name}.k_norm"), positions)
        v = self.project(both, f"{name}.v_proj").view(-1, 2, 32)
        scores = torch.einsum("ihd,jhd->hij", q, k.repeat_interleave(2, 1)) / 32**0.5
        behind = positions[n:, None] - positions
        if self.options.get("causal_head"):
            scores[:, behind < 0] = -torch.inf
        if self.config["layer_types"][layer] == "sliding_attention":
            scores[:, behind >= self.config["sliding_window"]] = -torch.inf
            if self.config.get("is_causal", True):
                scores[:, behind < 0] = -torch.inf
        mixed = torch.einsum("hij,jhd->ihd", scores.softmax(-1), v.repeat_interleave(2, 1))
        return self.project(mixed.flatten(1), f"{name}.o_proj")

    def mlp(self, u, context, layer):
        gate, up = (self.project(u, f"layers.{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        return self.project(F.silu(gate) * up, f"layers.{layer}.mlp.down_proj")

    def convolved(self, y, u, name, side):
        if f"{name}.base_kernel" not in self.w:
            return y
        dynamic, out = self.project(u, f"{name}.kernel_projection").view(-1, 2, 2, 6), torch.zeros_like(y)
        for j in range(len(y)):
            for t in range(min(j, 1) + 1):
                out[j] += (self.w[f"{name}.base_kernel"][side, t] + dynamic[j, side, t].repeat_interleave(16)) * y[
                    j - t
                ]
        return out

    def hidden(self, aux_hidden_states, anchor):
        """The hidden states at the positions that predict the first draft, the second, and so on."""
        context = self.norm(self.project(aux_hidden_states.double(), "fc"), "hidden_norm")
        x = self.embedding[[anchor] + [271] * (self.options["block_size"] - 1)] * self.options.get(
            "input_embedding_scale", 1
        )
        for layer in range(2):
            for norm, sublayer in (("input", self.attention), ("post_attention", self.mlp)):
                u, conv = self.norm(x, f"layers.{layer}.{norm}_layernorm"), f"layers.{layer}.{sublayer.__name__}_conv"
                x = x + self.convolved(sublayer(self.convolved(u, u, conv, 0), context, layer), u, conv, 1)
        return self.norm(x, "norm")[0 if self.options.get("sample_from_anchor", "markov_rank" in self.options) else 1 :]

    def step(self, h, parent, state):
        """The logits of every token after `parent`, the confidence, and the next state."""
        logits, confidence, w = self.head @ h, None, self.w
        if "selector_rank" in self.options:
            cap = self.options["final_logit_softcapping"]
            logits = cap * (logits * self.options["output_multiplier"] / cap).tanh()
            a, c = (w[f"candidate_selector.{side}_codebook"] for side in ("predecessor", "successor"))
            paired = logits + c @ (a[parent] * self.project(h, "candidate_selector.hidden_projection"))
            logits = paired.where(logits >= logits.topk(self.options["selector_top_k"]).values[-1], -torch.inf)
        if self.options.get("markov_rank"):
            m = e = w["markov_head.markov_w1.weight"][parent]
            if self.options["markov_head_type"] == "gated":
                m = e * self.project(torch.cat((h, e)), "markov_head.gate_proj").sigmoid()
            elif self.options["markov_head_type"] == "rnn":
                u, v, o = self.project(torch.cat((state, e, h)), "markov_head.joint_proj").chunk(3)
                m, state = o.tanh(), u.sigmoid() * state + (1 - u.sigmoid()) * v.tanh()
            logits = logits + w["markov_head.markov_w2.weight"] @ m
            features = torch.cat((h, e)) if self.options["confidence_head_with_markov"] else h
            confidence = self.project(features, "confidence_head.proj")[0]
        return logits.where(self.kept, -torch.inf), confidence, state
