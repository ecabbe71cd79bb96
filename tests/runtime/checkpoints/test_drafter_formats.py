"""A drafter that is saved as SpecForge, JetSpec or speculators would save it must be the same drafter."""

from dataclasses import replace

import pytest
import torch

from dspine_build.builder import build
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.utils.errors import CheckpointError
from tests.runtime.checkpoints.test_checkpoints import put
from tests.support.fakes import run
from tests.support.families import KEPT_TOKENS, make_variant
from tests.support.formats import as_specforge_dspark, as_speculators
from tests.support.kit import (
    ANSWERS,
    CASES,
    DRAFTER,
    END_TOKENS,
    PROMPTS,
    TARGET,
    edited,
    ids,
    kit_engine,
    open_kit,
    record_drafts,
)

LAYERS = "transformer_layer_config"
SLIDING = {"use_sliding_window": True, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}


def drafter(name, folder):
    if name == "dspine":
        return DRAFTER
    return as_speculators(DRAFTER, folder) if name == "dspine as speculators" else make_variant(name, folder)


def changed(name, tmp_path, settings=None, weights=None):
    """A variant with some dotted keys of its config set, or with its tensors edited."""

    def config(values):
        for path, value in (settings or {}).items():
            put(path, value)(values)

    return edited(drafter(name, tmp_path / "original"), tmp_path / "changed", config, weights)


def config_of(folder):
    return Checkpoints.open(TARGET, folder).draft.config


def drafts_of(folder):
    engine = kit_engine(draft=folder)
    drafts = record_drafts(engine)
    run(engine, PROMPTS[0], max_tokens=24)
    return drafts


def check_same_drafts(folder, original):
    torch.testing.assert_close(drafts_of(folder), drafts_of(original), atol=0, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name} as specforge" for name in ("dspark", "dspark gated", "dspark rnn", "dspark reduced")),
        *(f"{name} as speculators" for name in ("dflash", "dflash sliding", "dflash shifted", "dflash reduced")),
        *(f"{name} as speculators" for name in ("deepspec dflash", "dflash2 plain", "dspine")),
        *(f"dspark{name} as speculators" for name in ("", " gated", " rnn", " unshifted", " reduced")),
    ],
)
def test_each_format_gives_the_same_drafts(tmp_path, name):
    original = drafter(name.partition(" as ")[0], tmp_path / "original")
    check_same_drafts(drafter(name, tmp_path / "converted"), original)


@pytest.mark.parametrize(
    "name", ["dspark as specforge", "dflash as speculators", "dspark as speculators", "dspine as speculators"]
)
def test_a_bundle_of_each_format_accepts_what_the_authors_drafter_does(tmp_path, name):
    build(TARGET, drafter(name, tmp_path / "draft"), tmp_path / "bundle", backend="torch")
    rounds = CASES[0]["rounds"][name.split()[0]]
    with open_kit(tmp_path / "bundle", None, speculation="chain") as llm:
        assert llm.generate(PROMPTS[0]).speculation.accepted == [round_["accepted"] for round_ in rounds]


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("family", ["dflash", "dspark"])
def test_a_reduced_vocabulary_accepts_about_as_much_as_the_whole(tmp_path, family, precision):
    rounds = []
    for name in (family, f"{family} reduced as speculators"):
        with open_kit(draft=make_variant(name, tmp_path / name), speculation="tree", draft_precision=precision) as llm:
            results = llm.generate(PROMPTS)
        assert [ids(result) for result in results] == ANSWERS
        rounds.append(sum(len(result.speculation.rounds) for result in results))
    assert rounds[1] == pytest.approx(rounds[0], rel=0.1)


def test_a_token_outside_a_reduced_vocabulary_is_never_drafted_but_may_be_an_anchor(tmp_path):
    missing = ANSWERS[0][0]
    kept = KEPT_TOKENS[missing != KEPT_TOKENS]
    engine = kit_engine(draft=make_variant("dspark reduced as speculators", tmp_path / "draft", kept))
    drafts = record_drafts(engine)
    assert run(engine, PROMPTS[0], eos=END_TOKENS).tokens == ANSWERS[0]
    assert all(torch.isin(candidates, kept).all() for candidates, *_ in drafts)


@pytest.mark.parametrize(
    ("convert", "non_causal", "causal"),
    [
        (as_specforge_dspark, None, (True, False)),
        (as_speculators, None, (True, False)),
        (as_speculators, True, (False, False)),
    ],
)
def test_dsparks_sliding_layers_are_causal_unless_deepspec_saved_them(tmp_path, convert, non_causal, causal):
    deepspec = changed("dspark", tmp_path, SLIDING)
    converted = convert(deepspec, tmp_path / "converted")
    folder = edited(converted, tmp_path / "draft", put("sliding_window_non_causal", non_causal))
    assert (config_of(deepspec).causal, config_of(folder).causal) == ((False, False), causal)


def test_specforges_early_names_for_the_heads_load(tmp_path):
    def nest(tensors):
        for name in [name for name in tensors if name.startswith(("markov_head.", "confidence_head."))]:
            tensors[f"logit_head.{name}"] = tensors.pop(name)

    check_same_drafts(changed("dspark as specforge", tmp_path, weights=nest), tmp_path / "original")


@pytest.mark.parametrize(("alpha", "confidence"), [(1.0, 112), (0.0, 0), (None, 0)])
def test_specforge_has_a_confidence_head_by_default_if_it_trains_one(tmp_path, alpha, confidence):
    settings = {"dflash_config.enable_confidence_head": None, "dflash_config.confidence_head_alpha": alpha}
    assert config_of(changed("dspark as specforge", tmp_path, settings)).confidence == confidence


def test_specforge_may_give_each_head_its_own_keys(tmp_path):
    settings = {"dflash_config.attention_mode": "mha", "num_key_value_heads": 4}
    assert config_of(changed("dspark as specforge", tmp_path, settings)).decoder.kv_heads == 4


def test_a_speculators_dspark_from_before_sample_from_anchor_is_not_shifted(tmp_path):
    assert not config_of(changed("dspark as speculators", tmp_path, {"sample_from_anchor": None})).shifted


def test_llamas_config_supplies_its_own_defaults_for_speculators_layers(tmp_path):
    settings = {f"{LAYERS}.model_type": "llama", f"{LAYERS}.head_dim": None, f"{LAYERS}.rope_theta": 1e4}
    decoder = config_of(changed("dflash as speculators", tmp_path, settings)).decoder
    assert (decoder.head_dim, decoder.qk_norm) == (96 // 4, True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dspark as specforge", {"architectures": ["Qwen3DSparkModel"], "markov_rank": 16}),
        ("dspark as specforge", {"dflash_config.projector_type": None, "dflash_config.markov_head_type": None}),
        ("dspark as specforge", {"dflash_config.shift_label": False, "dflash_config.pure_draft_prefix_len": 0}),
        ("jetspec", {"dflash_config.target_hidden_size": 96}),
        ("dflash as speculators", {"architectures": None, "draft_vocab_size": None, "target_hidden_size": 96}),
        ("dflash2 plain as speculators", {"sliding_window_non_causal": None, "conv_kernel_size": None}),
        ("dspark as speculators", {f"{LAYERS}.rope_parameters.mrope_section": [6, 5, 5]}),
        ("dspine as speculators", {f"{LAYERS}.tie_word_embeddings": True, "embedding_loss_beta": 0.5}),
    ],
)
def test_other_spellings_mean_the_same(tmp_path, name, settings):
    assert config_of(changed(name, tmp_path, settings)) == config_of(tmp_path / "original")


def test_speculators_dspine_has_its_own_epsilon(tmp_path):
    config = config_of(changed("dspine as speculators", tmp_path, {"transfer_space_eps": 1e-3}))
    assert config == replace(config_of(DRAFTER), eps=1e-3, target_layers=None)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("jetspec", "dflash_config.target_hidden_size", 128),
        ("dspark as specforge", "dflash_config.projector_type", "domino"),
        ("dspark as specforge", "dflash_config.attention_mode", "mla"),
        ("dspark as specforge", "dflash_config.attention_mode", "mha"),
        ("dspark as specforge", "dflash_config.markov_head_type", "lstm"),
        ("dspark as specforge", "dflash_config.confidence_head_input", "pre_norm"),
        ("dspark as specforge", "dflash_config.confidence_head_bias", False),
        ("dspark as specforge", "dflash_config.pure_draft_prefix_len", 1),
        ("dspark as specforge", "dflash_config.surprise", True),
        ("dspark as specforge", "markov_rank", 17),
        *(("dflash as speculators", "speculators_model_type", name) for name in ("eagle3", "peagle", "mtp", "xpress")),
        ("dflash as speculators", "surprise", True),
        ("dflash as speculators", "markov_rank", 16),
        ("dflash as speculators", "sliding_window", 16),
        ("dflash as speculators", "block_size", 33),
        ("dflash as speculators", "mask_token_id", None),
        ("dflash as speculators", "sample_from_anchor", "yes"),
        ("dflash as speculators", "target_hidden_size", 128),
        *(("dflash as speculators", "draft_vocab_size", size) for size in (8, 273)),
        *(("dflash as speculators", "aux_hidden_state_layer_ids", x) for x in (None, [], [-1, 3], [3, 1], [1, 5])),
        ("dflash as speculators", LAYERS, None),
        ("dflash as speculators", f"{LAYERS}.surprise", True),
        ("dflash as speculators", f"{LAYERS}.block_size", 8),
        ("dflash as speculators", f"{LAYERS}.model_type", "gemma3_text"),
        ("dflash as speculators", f"{LAYERS}.hidden_size", 128),
        ("dflash as speculators", f"{LAYERS}.attention_bias", True),
        ("dflash as speculators", "speculators_config.algorithm", "eagle3"),
        ("dflash as speculators", "speculators_config.surprise", True),
        ("dflash as speculators", "speculators_config.proposal_methods", [{"verifier_accept_k": 2}]),
        ("dflash as speculators", "speculators_config.proposal_methods", [{"accept_tolerance": 0.1}]),
        ("dflash as speculators", "speculators_config.proposal_methods", ["greedy"]),
        ("dflash2 plain as speculators", "selector_top_k", 12),
        ("dflash2 plain as speculators", "draft_vocab_size", 200),
        ("dspark as speculators", "markov_head_type", "lstm"),
        ("dspark unshifted as speculators", "markov_head_type", "rnn"),
        ("dspine as speculators", "draft_vocab_size", 200),
        ("dspine as speculators", "sample_from_anchor", True),
        ("dspine as speculators", "transition_top_k", 12),
        ("dspine as speculators", "known_anchor_injection", False),
        ("dspine as speculators", "block_causal_attention", False),
    ],
)
def test_a_bad_config_names_its_key_as_it_was_saved(tmp_path, name, path, value):
    with pytest.raises(CheckpointError, match=rf"config\.json: (dflash_config\.)?{path}\b"):
        config_of(changed(name, tmp_path, {path: value}))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda w: w.pop("d2t"), "missing tensor d2t"),
        (lambda w: w.pop("lm_head.weight"), "missing tensor lm_head.weight"),
        (lambda w: w.update({"lm_head.weight": torch.zeros(272, 96)}), r"lm_head.weight has shape \[272, 96\]"),
        (lambda w: w.update(d2t=w["d2t"].bfloat16()), "d2t is BF16"),
        (lambda w: w["d2t"][-1].fill_(272), "d2t must give ascending token ids from 0 to 271"),
        (lambda w: w["d2t"][0].fill_(-1), "d2t must give ascending"),
        (lambda w: w["d2t"][1].copy_(w["d2t"][0] - 1), "d2t must give ascending"),
        (lambda w: w["d2t"].zero_(), "t2d and d2t name different tokens"),
    ],
)
def test_a_bad_reduced_vocabulary_is_named(tmp_path, edit, named):
    with pytest.raises(CheckpointError, match=named):
        kit_engine(draft=changed("dspark reduced as speculators", tmp_path, weights=edit))


def test_what_only_training_reads_may_be_there_or_not(tmp_path):
    def edit(tensors):
        del tensors["t2d"], tensors["embed_tokens.weight"]
        tensors["verifier_lm_head.weight"] = torch.zeros_like(tensors["lm_head.weight"])
        tensors["verifier_norm.weight"] = torch.zeros(96)

    check_same_drafts(changed("dflash reduced as speculators", tmp_path, weights=edit), tmp_path / "original")
