"""The tensor work of training: one optimiser step, and one validation."""

import ctypes
import logging
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.config.drafters.dspark import TARGET_COPIES
from dspine_runtime.layers.rotary import Rotary
from dspine_runtime.models.causal_lm import CausalLM

from . import clock
from .budget import TimeBudget
from .clock import Deadline
from .data.batches import BatchLoader
from .data.corpus import Corpus, Split
from .data.hidden_states import compute_hidden_states, needed_layer_ids
from .hyperparameters import Hyperparameters
from .loss import LossSchedule, Teacher, compute_loss, logit_variance_projection
from .optimizer import Optimizer
from .ranks import Ranks
from .schedule import StepSchedule, schedule_at
from .student import Student
from .validation import ValidationResult, replay
from .weights import Weights, measure_hidden_scale

_SCALE_SAMPLE_SIZE = 64  # The scale of each hidden-state channel is estimated from this many conversations.
# These are the numbers of two `mallopt` parameters in glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_log = logging.getLogger(__name__)


class Trainer:
    """Owns the drafter's weights, the optimiser and the batch loader. `TrainingLoop` decides when each method runs."""

    def __init__(
        self,
        hparams: Hyperparameters,
        ranks: Ranks,
        target: CausalLM,
        corpus: Corpus,
        split: Split,
        config: BlockConfig,
        saved_state: dict[str, Tensor],
        budget: TimeBudget,
    ) -> None:
        """`saved_state` comes from `state_dict` when a run is resumed, and is empty otherwise."""
        self._hparams = hparams
        self._ranks = ranks
        self._target = target
        self._corpus = corpus
        self._split = split
        self._config = config
        self._layer_ids = needed_layer_ids(config, target.config)

        token_counts = corpus.count_tokens(target.config.vocabulary)
        shape, accumulation_steps = hparams.batching(corpus.answer_lengths.sum(), ranks.world_size)
        self._loader = BatchLoader(corpus, split.train, self._hidden_states, token_counts, shape, hparams.options.seed)
        self.batches_per_step = accumulation_steps * ranks.world_size
        self.max_steps = hparams.max_steps(self._loader.batches_per_epoch / self.batches_per_step)

        # The target's tensors were created in inference mode, so autograd accepts only copies of them.
        self._embedding = target.embedding.clone()
        head = self._embedding if target.head_matrix is target.embedding else target.head_matrix.clone()
        self._teacher = Teacher(
            head=head,
            final_norm=target.copy_final_norm(),
            logit_soft_cap=target.logit_soft_cap,
            last_layer_index=self._layer_ids.index(target.config.layers - 1),
            logit_projection=logit_variance_projection(head, torch.from_numpy(token_counts).to(ranks.device)),
        )
        self._rotary = Rotary(config.decoder, ranks.device)

        # In a checkpoint, only the optimiser's tensors have a slash in their names.
        saved_weights = {name: tensor.to(ranks.device) for name, tensor in saved_state.items() if "/" not in name}
        optimizer_state = {name: tensor.to(ranks.device) for name, tensor in saved_state.items() if "/" in name}
        if saved_state:
            self.weights = Weights(config, saved_weights)
        else:
            self.weights = self._initial_weights(budget.side_task_deadline())
        ranks.broadcast(self.weights.tensors.values())
        self._optimizer = Optimizer(self.weights.trained, hparams.learning_rate, hparams.dtype)
        self._optimizer.load_state_dict(optimizer_state)

        self._compiled_loss_by_block_size: dict[int, Callable[..., Tensor]] = {}
        if not hparams.on_gpu:
            _keep_freed_memory()

    def compile(self, progress: float, deadline: Deadline) -> None:
        """Compile the loss now for each block size still to come, so that compiling cannot use up a late stage's time.

        A block size runs eagerly if compiling it would take over half of the time that is left until `deadline`.
        """
        if progress >= 1 or not self._hparams.should_compile(self.max_steps, deadline.seconds_left()):
            return
        compiled_loss = torch.compile(compute_loss, dynamic=False)
        upcoming = [self.schedule_at(later) for later in np.linspace(progress, 1, 100)]
        schedule_by_block_size = {schedule.block_size: schedule for schedule in upcoming}
        last_compile_seconds = 0.0
        for block_size, schedule in schedule_by_block_size.items():
            if last_compile_seconds >= deadline.seconds_left() / 2:
                return
            began = clock.now()
            self._compiled_loss_by_block_size[block_size] = compiled_loss
            try:
                self._batch_loss(0, schedule).backward()
            except torch._dynamo.exc.TorchDynamoException as error:
                if self._hparams.options.compile:
                    raise
                _log.warning("the step could not be compiled, and runs eagerly: %s", str(error).partition("\n")[0])
                self._compiled_loss_by_block_size.clear()
                return
            finally:
                self._optimizer.zero_grad()
            last_compile_seconds = clock.now() - began

    def step(self, first_batch: int, progress: float) -> bool:
        """Take one optimiser step. If the gradient is not finite, change nothing and return False."""
        schedule = self.schedule_at(progress)
        ranks = self._ranks
        batch_indices = range(first_batch + ranks.rank, first_batch + self.batches_per_step, ranks.world_size)
        for batch_index in batch_indices:
            loss = self._batch_loss(batch_index, schedule) / len(batch_indices)
            loss.backward()
        ranks.all_reduce_mean(self._optimizer.gradients())
        return self._optimizer.step(schedule.lr_scale)

    def validate(self, should_stop: Callable[[], bool]) -> ValidationResult:
        """Measure the acceptance length on the validation set, with the weights rounded as they would be saved."""
        exported = self.weights.official()
        dtype = self._hparams.dtype
        return replay(
            self._config,
            lambda name: exported[name].to(dtype),
            self._embedding,
            self._teacher.head,
            [self._corpus.example(index) for index in self._split.validation],
            (self._aux_hidden_states(index) for index in self._split.validation),
            should_stop,
        )

    def export_weights(self) -> dict[str, Tensor]:
        """Return the contents of `model.safetensors`. DeepSpec's format includes the target's embedding and LM head."""
        tensors = self.weights.official()
        for name, tensor in zip(self._config.optional_shapes(), (self._embedding, self._teacher.head)):
            if name in TARGET_COPIES:
                tensors[name] = tensor.to(torch.bfloat16, copy=True)
        return tensors

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that resuming needs: the float32 weights and the optimiser's state."""
        return self.weights.tensors | self._optimizer.state_dict()

    def schedule_at(self, progress: float) -> StepSchedule:
        return schedule_at(progress, self._config.depth + 1, fine_tuning=bool(self._hparams.options.init))

    def _batch_loss(self, batch_index: int, schedule: StepSchedule) -> Tensor:
        device = self._ranks.device
        batch = self._loader.get(batch_index, schedule.block_size, device)
        if schedule.block_size in self._compiled_loss_by_block_size:
            for tensor in (batch.states, batch.positions):  # The sequence length differs from batch to batch.
                torch._dynamo.mark_dynamic(tensor, 1)
        read = self.weights.reader(self._hparams.dtype)
        student = Student(self._config, read, self._embedding, self._rotary, self._hparams.options.injection)
        loss_function = self._compiled_loss_by_block_size.get(schedule.block_size, compute_loss)
        return loss_function(student, self._teacher, batch, LossSchedule.from_step(schedule, device))

    def _initial_weights(self, deadline: Deadline) -> Weights:
        scale = measure_hidden_scale(self._sample_aux_hidden_states(deadline))
        initial = self._hparams.initial_drafter
        if initial:
            return Weights.adopt(self._config, initial.files.reader(self._ranks.device, torch.float32), scale)
        return Weights.fresh(self._config, self._teacher.head, scale, self._hparams.options.seed)

    def _sample_aux_hidden_states(self, deadline: Deadline) -> Iterator[Tensor]:
        """Yield the drafter's inputs at the answer tokens of some training conversations, until `deadline`."""
        for index in np.random.default_rng(0).permutation(self._split.train)[:_SCALE_SAMPLE_SIZE]:
            answer_positions = np.flatnonzero(self._corpus.example(index).answer[:-1])
            yield self._aux_hidden_states(index)[answer_positions]
            if deadline.passed():
                return

    def _aux_hidden_states(self, index: int) -> Tensor:
        """Return a conversation's hidden states at the target layers that the drafter reads."""
        return self._hidden_states(index)[:, : len(self._config.target_layer_ids)]

    def _hidden_states(self, index: int) -> Tensor:
        """Return a conversation's hidden states from the corpus, or compute them if the corpus does not store them."""
        stored = self._corpus.hidden_states(index, self._layer_ids)
        if stored is None:
            return compute_hidden_states(self._target, self._corpus.example(index).tokens, self._layer_ids)
        return stored.to(self._ranks.device, self._hparams.dtype)


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, or each step would page-fault its activations in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
