"""Learning, while serving, how likely each kind of draft token is to be accepted.

At each node of an accepted path the target chose a token. That labels every candidate child of the node as right or
wrong, whether or not the child was in the tree. The device collects those few examples, and the host fits two small
models to them. The models describe kinds of draft and never particular tokens, so one request's text cannot be drafted
for another.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.edges import FEATURES, RAW_WEIGHTS
from dspine_plugins.ngram import CASES, MATCH_LENGTHS, NgramMatch
from dspine_plugins.path_examples import path_examples
from dspine_runtime.utils.device import upload

_PRIOR_WEIGHTS = (
    ((0.5, 0.5, 0.5, 0.25), (-2.0, 0, 0, -0.6)),
    ((0.55, 0.35, 0.5, 0.25), (-1.0, 0, 0, -0.6)),
)
"""The weights of `score_edges` before any learning, for greedy requests and then for sampled ones."""
_RIDGE = 20.0
"""This is added to the Hessian's diagonal, so that the weights move little while there are few examples."""
_DECAY_EXAMPLES = 4000
"""An example's influence falls by a factor of e over this many later ones, so that the fit follows the workload."""
_EXAMPLES_PER_FIT = 24
"""Each fit costs host time and an upload, so it waits for this many emitted tokens."""

_LENGTH_BUCKETS = np.array([-1, *np.floor(2 * np.log2(np.arange(1, MATCH_LENGTHS)))])
"""Long matches are rare, so similar lengths share their counts: two buckets for each doubling, and one for no match."""
_PRIOR_COPY_PROBS = np.arange(MATCH_LENGTHS) ** 1.5 / (np.arange(MATCH_LENGTHS) ** 1.5 + 12)
"""Before any learning, a match of one token continues with probability 0.08, and a match of eight with 0.65."""
_PRIOR_TRIALS = 4.0
"""The prior copy probability counts as this many examples."""
_MAX_COPY_PROB = 0.99
"""Staying below 1 leaves the drafter's other candidates a finite log-probability."""


class Calibration:
    """Fits the weights of `score_edges`, and the probability that the target goes on copying an n-gram match.

    It owns the device tensors `weights` and `copy_probs`. They are updated in place, because CUDA graphs read them.
    """

    def __init__(self, depth: int, k: int, ngram_len: int, device: torch.device, *, learns: bool) -> None:
        """With a `depth` of 0 there are no edges, and only the copy probabilities are learned."""
        self.learns = learns
        self._depth = depth
        self._k = k
        self._ngram_len = ngram_len
        self._num_copied = np.zeros(CASES)
        self._num_trials = np.zeros(CASES)
        # Each of these four has an entry for greedy requests, and then one for sampled requests.
        self._host_weights = np.array(_PRIOR_WEIGHTS if learns else (RAW_WEIGHTS, RAW_WEIGHTS))
        self._hessians = np.zeros((2, 2 * FEATURES, 2 * FEATURES))
        self._pending_features: tuple[list[np.ndarray], ...] = ([], [])
        self._pending_emitted: tuple[list[int], ...] = ([], [])
        self.weights = upload(self._host_weights, device, np.float32)
        self.copy_probs = upload(self._estimate_copy_probs(), device, np.float32)

    @property
    def width(self) -> int:
        """How many numbers `collect_features` returns for each request."""
        if not self.learns:
            return 0
        return self._edge_features_width + self._depth + 3 * self._ngram_len

    @property
    def _edge_features_width(self) -> int:
        return self._depth * (self._k + 1) * FEATURES

    def collect_features(
        self, candidates: Tensor, features: Tensor, match: NgramMatch | None, tokens: Tensor
    ) -> Tensor:
        """On the device, gather the features and labels [requests, width] along the emitted `tokens`."""
        examples = path_examples(features, candidates, tokens, max_depth=self._depth)
        return torch.cat((examples, ngram_features(match, tokens)), 1) if match else examples

    def learn(self, calibration_features: np.ndarray, emitted: int, sampled: bool) -> Callable[[], object] | None:
        """On the host, record one request's round, and fit once there are enough examples.

        After a fit, this returns a function that updates the device. The caller runs it on the compute stream.
        """
        pending_features = self._pending_features[sampled]
        pending_emitted = self._pending_emitted[sampled]
        pending_features.append(calibration_features)
        pending_emitted.append(emitted)
        if sum(pending_emitted) < _EXAMPLES_PER_FIT:
            return None

        boundaries = [self._edge_features_width, self._edge_features_width + self._depth]
        edge_features, labels, ngram_columns = np.split(np.stack(pending_features), boundaries, 1)
        num_emitted = np.array(pending_emitted)[:, None]
        if self._depth:
            edge_features = edge_features.reshape(*labels.shape, -1, FEATURES)
            self._fit_edges(int(sampled), edge_features, labels.astype(int), num_emitted)
        if self._ngram_len:
            is_right, cases, draft_probs = np.split(ngram_columns, 3, 1)
            self._fit_copy_probs(is_right, cases, draft_probs, num_emitted)
        pending_features.clear()
        pending_emitted.clear()

        weights = self._host_weights.copy()
        copy_probs = self._estimate_copy_probs()

        def update_device() -> None:
            self.weights.copy_(upload(weights, self.weights.device, np.float32))
            self.copy_probs.copy_(upload(copy_probs, self.copy_probs.device, np.float32))

        return update_device

    def _fit_edges(self, mode: int, features: np.ndarray, labels: np.ndarray, num_emitted: np.ndarray) -> None:
        """Take one Newton step on the softmax's log-likelihood, with a Hessian that includes earlier batches."""
        # A step is an example only if every token before it was a candidate. Otherwise its parent has no features.
        is_example = (np.arange(self._depth) < num_emitted) & _all_before(labels < self._k) & (labels >= 0)
        labels = labels[is_example]
        features = features[is_example]
        num_examples = len(labels)

        # The k children use the first half of the weights, and the outcome "none of them" uses the second half.
        inputs = np.zeros((num_examples, self._k + 1, 2 * FEATURES))
        inputs[:, :-1, :FEATURES] = features[:, :-1]
        inputs[:, -1, FEATURES:] = features[:, -1]
        logits = inputs @ self._host_weights[mode].ravel()
        probs = np.exp(logits - logits.max(1, keepdims=True))
        probs = (probs / probs.sum(1, keepdims=True))[..., None]

        centred = inputs - (probs * inputs).sum(1, keepdims=True)
        gradient = centred[np.arange(num_examples), labels].sum(0)
        flat = centred.reshape(-1, 2 * FEATURES)
        self._hessians[mode] *= np.exp(-num_examples / _DECAY_EXAMPLES)
        self._hessians[mode] += (probs.reshape(-1, 1) * flat).T @ flat
        step = np.linalg.solve(self._hessians[mode] + _RIDGE * np.eye(2 * FEATURES), gradient)
        step /= max(np.linalg.norm(step), 1)
        self._host_weights[mode] += step.reshape(2, FEATURES)

    def _fit_copy_probs(
        self, is_right: np.ndarray, cases: np.ndarray, draft_probs: np.ndarray, num_emitted: np.ndarray
    ) -> None:
        """Count how often n-gram drafts were right. One that the drafter also predicted gets partial credit."""
        is_example = (np.arange(self._ngram_len) < num_emitted) & _all_before(is_right > 0)
        cases = cases[is_example].astype(int)
        copy_probs = self._estimate_copy_probs().ravel()[cases]
        accept_probs = copy_probs + (1 - copy_probs) * draft_probs[is_example]
        credit = is_right[is_example] * copy_probs / np.maximum(accept_probs, 1e-9)
        decay = np.exp(-len(cases) / _DECAY_EXAMPLES)
        self._num_copied *= decay
        self._num_trials *= decay
        np.add.at(self._num_copied.reshape(-1), cases, credit)
        np.add.at(self._num_trials.reshape(-1), cases, 1)

    def _estimate_copy_probs(self) -> np.ndarray:
        same_bucket = _LENGTH_BUCKETS[:, None] == _LENGTH_BUCKETS
        num_copied = self._num_copied @ same_bucket + _PRIOR_TRIALS * _PRIOR_COPY_PROBS
        num_trials = self._num_trials @ same_bucket + _PRIOR_TRIALS
        return np.minimum(num_copied / num_trials, _MAX_COPY_PROB)


def ngram_features(match: NgramMatch, tokens: Tensor) -> Tensor:
    """The columns that `Calibration.learn` needs about an n-gram draft, given the emitted `tokens`."""
    is_right = match.tokens == tokens[:, : match.tokens.shape[1]]
    return torch.cat((is_right, match.cases, match.draft_probs), 1)


def _all_before(condition: np.ndarray) -> np.ndarray:
    """For each entry of a boolean matrix, say whether all the entries to its left are true."""
    failures = ~condition
    return np.cumsum(failures, 1) - failures == 0
