"""The training loss: distillation from the target over a sampled vocabulary, and a term for each extra drafter head.

The target is the teacher and the drafter is the student. Per-token tensors here have the shape [blocks, depth, ...].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .data.batches import Batch
from .schedule import StepSchedule
from .student import Student

_ALIGNMENT_WEIGHT = 0.1  # This weighs DSpine's cosine term, relative to the negative log-likelihood.
_REGRESSION_WEIGHT = 0.15  # This weighs the squared error of the logits, which teaches about unlikely tokens too.
# A draft token counts only if the earlier ones are accepted. At 1 its weight would be the probability of that, and at 0
# all positions would weigh the same.
_POSITION_DISCOUNT = 0.7
_MIN_CANDIDATE_PROB = 1e-4  # The refinement term is skipped where the teacher gives all candidates less than this.
_COVARIANCE_TOKENS = 32768  # The logits' variance is estimated from this many of the most frequent tokens.


class Teacher(NamedTuple):
    """The target's final norm and LM head, which turn its last layer's hidden states into logits."""

    head: Tensor
    final_norm: Callable[[Tensor], Tensor]
    logit_soft_cap: float
    last_layer_index: int  # This indexes the layer dimension of `Batch.states`.
    logit_projection: Tensor  # `logit_variance_projection` computes this.


class LossSchedule(NamedTuple):
    """The fields of `StepSchedule` that the loss reads. They are tensors, so that a new value causes no recompiling."""

    teacher_forcing_prob: Tensor
    alignment_scale: Tensor
    sharpness: Tensor

    @classmethod
    def from_step(cls, step: StepSchedule, device: torch.device) -> "LossSchedule":
        return cls(
            teacher_forcing_prob=torch.tensor(float(step.teacher_forcing_prob), device=device),
            alignment_scale=torch.tensor(float(step.alignment_scale), device=device),
            sharpness=torch.tensor(float(step.sharpness), device=device),
        )


def logit_variance_projection(head: Tensor, token_counts: Tensor) -> Tensor:
    """Return a matrix M such that |x M|^2 is the variance of the logits of x, with frequent tokens weighted more.

    With M, the loss regresses on the target's logits at the cost of a [hidden, hidden] GEMM.
    """
    smoothed_counts = ((token_counts + 0.1) ** 0.75).float()
    weights, token_ids = smoothed_counts.topk(min(_COVARIANCE_TOKENS, len(token_counts)))
    weights = weights / weights.sum()
    vectors = head[token_ids].float()
    centred = vectors - weights @ vectors
    eigenvalues, eigenvectors = torch.linalg.eigh((centred.T * weights) @ centred)
    return (eigenvectors * eigenvalues.clamp(min=0).sqrt()).to(head.dtype)


def compute_loss(student: Student, teacher: Teacher, batch: Batch, schedule: LossSchedule) -> Tensor:
    """Return the batch's loss, as a weighted mean over all the draft positions that lie inside an answer."""
    drafts = student.draft(batch, schedule.teacher_forcing_prob)
    head = teacher.head[batch.vocabulary]
    labels = batch.labels.flatten(0, 1)[..., None]
    teacher_hidden, teacher_probs = _teacher_outputs(teacher, batch, head)

    logits = F.linear(drafts.first.contiguous(), head)
    if drafts.correction is not None:
        logits = logits + drafts.correction
    is_label = labels == torch.arange(len(head), device=head.device)
    losses, nll = _distillation_loss(logits.float(), teacher_probs, is_label, schedule.sharpness)
    label_probs = (-nll).exp()
    student_hidden = drafts.first

    if drafts.confidence is not None:
        # DSpark's confidence head learns the acceptance rate, which is the overlap of the two distributions.
        overlap = torch.minimum(logits.detach().float().softmax(-1), teacher_probs).sum(-1).clamp(max=1)
        losses = losses + F.binary_cross_entropy_with_logits(drafts.confidence, overlap, reduction="none")

    if drafts.refined is not None:
        # DSpine scores the first pass's top candidates again once it knows the parent token.
        student_hidden = drafts.refined
        candidates = logits.detach().topk(student.config.candidates, sorted=False).indices
        candidate_logits = (student_hidden[:, :, None].float() * F.embedding(candidates, head).float()).sum(-1)
        refinement, label_probs = _refinement_loss(
            candidate_logits, teacher_probs.gather(-1, candidates), candidates == labels, schedule.sharpness
        )
        losses = losses + refinement

    logit_error = ((student_hidden - teacher_hidden) @ teacher.logit_projection).float().square().sum(-1)
    losses = losses + (1 - schedule.sharpness) * _REGRESSION_WEIGHT * logit_error

    weights = _position_weights(label_probs.detach(), batch.supervised.flatten(0, 1))
    if drafts.alignment is not None:
        mean_nll = (weights * nll.detach()).sum()
        losses = losses + schedule.alignment_scale * _ALIGNMENT_WEIGHT * mean_nll * drafts.alignment
    return (weights * losses).sum()


def _teacher_outputs(teacher: Teacher, batch: Batch, head: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input of the target's LM head and its probabilities over the sampled vocabulary, for each draft."""
    num_conversations, length = batch.positions.shape
    depth = batch.labels.shape[2]
    device = head.device
    last_layer = batch.states[:, :, teacher.last_layer_index].to(head.dtype)
    hidden = teacher.final_norm(last_layer).flatten(0, 1)
    logits = F.linear(hidden, head).float()
    if cap := teacher.logit_soft_cap:
        logits = cap * (logits / cap).tanh()
    probs = logits.softmax(-1).to(head.dtype)
    in_conversation = (batch.anchors[..., None] + torch.arange(depth, device=device)).clamp(max=length - 1)
    conversation_starts = length * torch.arange(num_conversations, device=device)[:, None, None]
    token_indices = (in_conversation + conversation_starts).flatten(0, 1)
    return hidden[token_indices], probs[token_indices].float()


def _distillation_loss(
    logits: Tensor, teacher_probs: Tensor, is_label: Tensor, sharpness: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the distillation loss and the negative log-likelihood of the true token.

    Cross-entropy against the teacher's distribution learns fastest. As `sharpness` grows, the soft labels move towards
    the true token, and the loss moves towards the L1 distance between the distributions, on which acceptance depends.
    """
    logprobs = logits.log_softmax(-1)
    soft_labels = torch.lerp(teacher_probs, is_label.float(), sharpness / 2)
    cross_entropy = -(soft_labels * logprobs).sum(-1)
    l1_distance = (logprobs.exp() - soft_labels).abs().sum(-1)
    loss = torch.lerp(cross_entropy, l1_distance, sharpness)
    nll = -logprobs.where(is_label, 0).sum(-1)
    return loss, nll


def _refinement_loss(
    logits: Tensor, teacher_probs: Tensor, is_label: Tensor, sharpness: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the distillation loss among the candidates alone, and the student's probability of the true token."""
    total_prob = teacher_probs.sum(-1)
    renormalized = teacher_probs / total_prob[..., None].clamp(min=_MIN_CANDIDATE_PROB)
    loss, nll = _distillation_loss(logits, renormalized, is_label, sharpness)
    label_probs = (-nll).exp().where(is_label.any(-1), 0)
    return loss.where(total_prob > _MIN_CANDIDATE_PROB, 0), label_probs


def _position_weights(label_probs: Tensor, supervised: Tensor) -> Tensor:
    """Weigh each draft position by how likely the earlier drafts of its block are to be accepted. The sum is 1."""
    discounts = 1 - _POSITION_DISCOUNT * (1 - label_probs)
    weights = F.pad(discounts[:, :-1], (1, 0), value=1).cumprod(1).where(supervised, 0)
    return weights / weights.sum()
