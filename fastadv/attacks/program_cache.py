"""Traces attack iterations once per attack, execution config and batch size, and replays them."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor, nn

from fastadv.attacks.base import Attack, AttackState, select_rows
from fastadv.attacks.constraints import Constraints
from fastadv.attacks.quantization import QuantizedInputClassifier
from fastadv.compiler.cuda_graph import GraphMemoryPool
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.rng import CounterRng
from fastadv.runtime.classifier import Classifier
from fastadv.runtime.program import build_program, warn_of_compile_error
from fastadv_kernels.rng import make_key

_AttackProgram = Callable[[AttackState], AttackState]


class ProgramCache:
    """The traced programs of one module. They read its current weights, and share one RNG and one memory pool."""

    def __init__(self, module: nn.Module, constraints: Constraints, device: torch.device) -> None:
        self.module = module
        self._constraints = constraints
        self._device = device
        self._rng_key = make_key(0, device)
        self.rng = CounterRng(self._rng_key)
        self.sample_iteration_counts: Counter[Hashable] = Counter()
        """Samples times iterations run so far, by `Attack.cache_key`."""
        self.has_compile_failed = False
        self._programs: dict[Hashable, _AttackProgram] = {}
        self._memory_pool = GraphMemoryPool()

    def __len__(self) -> int:
        return len(self._programs)

    def seed_rng(self, seed: int, run_index: int, first_row: int) -> None:
        # In place, since traced programs hold a reference to the key.
        self._rng_key.copy_(torch.tensor([seed, run_index, 0, first_row]))
        self.rng.reset(self._rng_key)

    def run_iterations(
        self, model: Classifier, attack: Attack, iteration_count: int, state: AttackState
    ) -> AttackState:
        """Run `attack.step` on `model` without a cached program. This is also the function that is traced."""

        def run_step(*tensors: Tensor) -> list[Tensor]:
            previous_state = dict(zip(state, tensors, strict=True))
            threat = self._constraints.build_threat(previous_state["eps"], self.rng)
            attacked_model = model
            if self._constraints.quantize:
                quantize = partial(self._constraints.round_images, clean=previous_state["clean"], eps=threat.eps)
                attacked_model = QuantizedInputClassifier(model, quantize)
            next_state = previous_state | attack.step(attacked_model, previous_state, threat)
            return list(next_state.values())

        self.rng.reset(self._rng_key, stream=1)
        outputs = model.repeat(iteration_count, run_step, *state.values())
        return dict(zip(state, outputs, strict=True))

    def run_program(
        self, execution: ExecutionConfig, attack: Attack, iteration_count: int, state: AttackState, padded_size: int
    ) -> AttackState:
        """Run the program for `padded_size` samples, padding `state` with repeated rows. Trace it on a cache miss."""
        sample_count = len(state["sample_index"])
        if padded_size > sample_count:
            state = select_rows(state, torch.arange(padded_size, device=self._device) % sample_count)
        shapes = tuple((name, tensor.shape) for name, tensor in state.items())
        cache_key = (attack.cache_key, iteration_count, execution, shapes)
        if cache_key not in self._programs:
            self._programs[cache_key] = self._build_program(execution, attack, iteration_count, state)
        outputs = self._programs[cache_key](state)
        return {name: tensor[:sample_count].clone() for name, tensor in outputs.items()}

    def _build_program(
        self, execution: ExecutionConfig, attack: Attack, iteration_count: int, example_state: AttackState
    ) -> _AttackProgram:
        inputs = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in example_state.items()}
        model = Classifier(self.module, execution, self.rng)

        def compute_outputs() -> list[Tensor]:
            return list(self.run_iterations(model, attack, iteration_count, inputs).values())

        def record_compile_error(error: Exception) -> None:
            self.has_compile_failed = True
            warn_of_compile_error(error)

        program = build_program(compute_outputs, execution, [], self._device, self._memory_pool, record_compile_error)

        def replay_program(state: AttackState) -> AttackState:
            for name, tensor in inputs.items():
                tensor.copy_(state[name])
            return dict(zip(inputs, program(), strict=True))

        return replay_program
