"""What is trained must be what is served."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.config.drafters.dspine import BRIDGE
from dspine_runtime.layers.rotary import Rotary
from dspine_trt.train import validation
from dspine_trt.train.data import batches as batching
from dspine_trt.train.loss import LossSchedule, Teacher, compute_loss, logit_variance_projection
from dspine_trt.train.schedule import schedule_at
from dspine_trt.train.student import Student
from dspine_trt.train.validation import replay
from dspine_trt.train.weights import Weights, whiten
from tests.support.families import PlainDrafter, make_variant
from tests.support.kit import ACCEPTED, ANSWERS, EXPECTED, PROMPTS, TARGET

CPU = torch.device("cpu")
NEVER, ALWAYS = torch.tensor(0.0), torch.tensor(1.0)


@pytest.fixture(autouse=True)
def no_gaps(monkeypatch):
    monkeypatch.setattr(batching, "_GAP_PROB", 0)


def adopted(pair):
    config = pair.draft.config
    scale = (
        2
        ** torch.randint(
            -3, 4, (len(config.target_layer_ids) * 96,), generator=torch.Generator().manual_seed(0)
        ).float()
    )
    return Weights.adopt(config, pair.draft.files.reader(CPU, torch.float32), scale)


def student_of(weights, target, injects=True, config=None):
    config = config or weights.config
    rotary = Rotary(config.decoder, CPU)
    return Student(config, weights.reader(torch.float32), target.embedding.clone(), rotary, injects)


def teacher_of(target):
    head = target.head_matrix.clone()
    return Teacher(head, target.copy_final_norm(), 0.0, -1, logit_variance_projection(head, torch.ones(272)))


def test_a_training_block_gives_the_authors_tensors(pair, target, batches):
    batch = batches(2, 128, members=[0, 1]).get(0, 16, CPU)
    drafts, head = student_of(adopted(pair), target).draft(batch, NEVER), target.head_matrix.clone()
    for row, anchors in enumerate(batch.anchors.tolist()):
        case = [len(prompt) for prompt in PROMPTS].index(min(anchors))
        for round_, anchor in enumerate((min(anchors), min(anchors) + ACCEPTED[case][0] + 1)):
            name, block = f"dspine.case{case}.round{round_}", row * len(anchors) + anchors.index(anchor)
            torch.testing.assert_close(drafts.first[block] @ head.T, EXPECTED[f"{name}.logits"], atol=1e-3, rtol=0)
            candidates, transitions = EXPECTED[f"{name}.candidates"].long(), EXPECTED[f"{name}.transitions"]
            parent_table = torch.cat((batch.tokens.flatten(0, 1)[block, :1].expand(1, 16), candidates[:-1]))
            steps, parent_indices = (parent_table == batch.tokens.flatten(0, 1)[block, :-1, None]).nonzero().T
            refined = (drafts.refined[block] @ head.T).gather(1, candidates)
            assert len(steps) > 16
            torch.testing.assert_close(refined[steps], transitions[steps, parent_indices], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["dflash", "dflash sliding", "dspark", "dspark rnn"])
def test_a_training_block_of_another_method_follows_the_spec(tmp_path, target, batches, name):
    folder = make_variant(name, tmp_path / "draft")
    pair, plain = Checkpoints.open(TARGET, folder), PlainDrafter(folder)
    batch = batches(1, 1).get(3, pair.draft.config.depth + 1, CPU)
    weights = adopted(pair)
    drafts, tokens = student_of(weights, target).draft(batch, NEVER), batch.tokens[0, 0].tolist()
    logits = drafts.first[0] @ target.head_matrix.clone().T + (0 if drafts.correction is None else drafts.correction[0])
    aux_hidden_states, state = batch.states[0, : int(batch.anchors), :2].flatten(1), torch.zeros(16).double()
    for step, h in enumerate(plain.hidden(aux_hidden_states, tokens[0])):
        right, confidence, state = plain.step(h, tokens[step], state)
        torch.testing.assert_close(logits[step], right.float(), atol=1e-3, rtol=0)
        assert confidence is None or drafts.confidence[0, step].item() == pytest.approx(confidence.item(), abs=1e-3)
    compute_loss(student_of(weights, target), teacher_of(target), batch, LossSchedule(NEVER, ALWAYS, NEVER)).backward()
    assert all(tensor.grad.any() for tensor in weights.trained.values())


@pytest.mark.parametrize("window", [0, 5])
def test_a_block_sees_neither_its_future_nor_past_its_window(pair, target, batches, window):
    batch, weights = batches(1, 1).get(3, 8, CPU), adopted(pair)
    decoder = replace(weights.config.decoder, windows=(window,) * weights.config.decoder.layers)
    student = student_of(weights, target, config=replace(weights.config, decoder=decoder))
    states = batch.states.clone().requires_grad_()
    student.draft(batch._replace(states=states), NEVER).first.square().sum().backward()
    anchor = int(batch.anchors)
    assert states.grad[0].flatten(1).any(1).nonzero().flatten().tolist() == [
        *range(anchor - 4 if window else 0, anchor)
    ]


def test_only_teacher_forcing_shows_the_first_pass_the_true_tokens(pair, target, batches):
    batch, student = batches(2, 4).get(0, 8, CPU), student_of(adopted(pair), target)
    other = batch._replace(tokens=torch.cat((batch.tokens[..., :1], (batch.tokens[..., 1:] + 1) % 256), -1))
    assert student.draft(batch, NEVER).first.equal(student.draft(other, NEVER).first)
    taught, misled = student.draft(batch, ALWAYS).first, student.draft(other, ALWAYS).first
    assert taught[:, 0].equal(misled[:, 0])
    assert not taught[:, 1].allclose(misled[:, 1], atol=1e-2)


def test_without_injections_the_drafter_is_one_whose_writes_are_zero(pair, target, batches):
    batch, weights = batches(2, 4).get(0, 8, CPU), adopted(pair)
    weights.tensors[f"{BRIDGE}feature_write_weights"].detach().zero_()
    plain, whole = (student_of(weights, target, injects).draft(batch, NEVER) for injects in (False, True))
    torch.testing.assert_close(plain.first, whole.first)
    torch.testing.assert_close(plain.first, whole.refined)


def test_the_loss_reaches_every_trained_tensor_and_knows_a_good_drafter(pair, target, batches):
    batch, loss_schedule = (
        batches(4, 8).get(0, 16, CPU),
        LossSchedule.from_step(schedule_at(0.5, 16, fine_tuning=True), CPU),
    )
    good = adopted(pair)
    new = Weights.fresh(good.config, target.head_matrix.clone(), torch.ones_like(good.tensors["tap_scale"]), 0)
    low, high = (compute_loss(student_of(x, target), teacher_of(target), batch, loss_schedule) for x in (good, new))
    assert low < high / 2
    low.backward()
    assert [name for name, tensor in good.trained.items() if tensor.grad is None or not tensor.grad.any()] == []


def test_positions_past_the_end_of_an_answer_count_for_nothing(pair, target, batches):
    batch, loss_schedule = (
        batches(4, 48).get(0, 16, CPU),
        LossSchedule.from_step(schedule_at(0.5, 16, fine_tuning=True), CPU),
    )
    assert not batch.supervised.all()
    other = batch._replace(labels=batch.labels.where(batch.supervised, 7))
    student, teacher = student_of(adopted(pair), target), teacher_of(target)
    assert compute_loss(student, teacher, batch, loss_schedule) == compute_loss(student, teacher, other, loss_schedule)


def test_validation_counts_the_authors_rounds(pair, target, cases):
    config, read = pair.draft.config, pair.draft.files.reader(CPU, torch.float32)
    for (_, example, states), accepted, answer in zip(cases, ACCEPTED, ANSWERS):
        aux_hidden_states = [states[:, : len(config.target_layer_ids)]]
        emitted = replay(
            config, read, target.embedding, target.head_matrix, [example], aux_hidden_states
        ).tokens_per_round
        assert (len(emitted), sum(emitted)) == (len(accepted), len(answer) - 1)
        assert emitted[:-1] == [count + 1 for count in accepted[:-1]]


def test_validation_is_the_same_in_groups_and_can_be_cut_short(pair, target, cases, monkeypatch):
    config, read = pair.draft.config, pair.draft.files.reader(CPU, torch.float32)
    examples = [case.example for case in cases]
    aux_hidden_states = [case.hidden_states[:, : len(config.target_layer_ids)] for case in cases]
    measure = partial(replay, config, read, target.embedding, target.head_matrix, examples, aux_hidden_states)
    monkeypatch.setattr(validation, "_CPU_BATCH_SIZE", 4)
    emitted, conversations, is_complete = measure()
    assert (len(emitted), conversations, is_complete) == (sum(map(len, ACCEPTED)), 6, True)
    assert measure(should_stop=lambda: True) == ([ACCEPTED[0][0] + 1], 1, False)


def test_the_codebook_is_the_whitened_head():
    head = torch.randn(9000, 24, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 6, 24) + 1
    codebook, axes = whiten(head, 8)
    centred = (unit := F.normalize(head.double(), dim=1)) - unit.mean(0)
    left, _, right = np.linalg.svd(centred.numpy(), full_matrices=False)
    signs = np.sign((right[:8] * axes.numpy()).sum(1))
    np.testing.assert_allclose(axes, right[:8] * signs[:, None], atol=1e-3)
    np.testing.assert_allclose(codebook, F.normalize(torch.from_numpy(left[:, :8] * signs), dim=1), atol=5e-3)


def test_adopting_a_drafter_and_saving_it_changes_nothing(pair):
    for name, tensor in adopted(pair).official().items():
        if name in pair.draft.files:
            assert tensor.equal(pair.draft.files.tensor(name)), name
