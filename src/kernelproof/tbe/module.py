"""The public module."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch.nn.parallel import DistributedDataParallel

from kernelproof._utils import torch_internals
from kernelproof._utils.arrays import Array, Device
from kernelproof._utils.validation import check_choice, check_flag, check_integer
from kernelproof.gpu.device import resolve_device
from kernelproof.tbe.base import EmbeddingModule, validate_step_in_backward
from kernelproof.tbe.batch import validate_batch
from kernelproof.tbe.engine import Engine
from kernelproof.tbe.layout import validate_layout
from kernelproof.tbe.storage import DTYPES, Conversion, State, TensorList
from kernelproof.tbe.training import hooks
from kernelproof.tbe.training.autograd import look_up
from kernelproof.tbe.training.proxy_gradient import ProxyGradient, attach
from kernelproof.tbe.update_rule import STATE_NAMES, validate_number, validate_optimizer

BOUNDS_CHECKS = ("raise", "warn")
MAX_RUN_THRESHOLD = 2**16
_OWN_STREAM = 0x7BE5EED  # or the first table would repeat what `torch.manual_seed(seed)` gives the next layer


class TableBatchedEmbeddingBag(EmbeddingModule):
    """Embedding tables that are pooled in one launch, and trained by one fused update. The layout is FBGEMM's.

    An `EmbeddingOptimizer` takes the step, or else `backward` does.

    Parameters
    ----------
    tables : iterable of (rows, width)
        They start uniform within ±1/√rows.
    pooling : {"sum", "mean", "none"}, default="sum"
        "none" gives a row per lookup, and needs equal widths.
    optimizer : {"rowwise_adagrad", "sgd", "adagrad", "adam"} or None, default="rowwise_adagrad"
        With None, the tables are ordinary parameters.
    lr : float, default=0.01
        The learning rate.
    eps : float, default=1e-8
        Added to the divisor of the Adagrads and Adam.
    dtype, output_dtype : torch.dtype, default=torch.float32
        Of the tables and the output: fp32, fp16 or bf16. Sums and updates are always in fp32.
    stochastic_rounding : bool, default=True
        For updates of fp16 and bf16 tables.
    bounds_check : {"raise", "warn"}, default="raise"
        "raise" waits for the GPU once per forward. "warn" never does: it skips and counts bad lookups.
    feature_table_map : iterable of int, optional
        Each feature's table. By default there is one feature per table.
    device : str, int or torch.device, optional
        By default the GPU, if there is one.
    weight_decay : float, default=0
        Only rows that are looked up decay.
    weight_decay_mode : {"decoupled", "l2"}, default="decoupled"
        Whether the decay shrinks the row, or is added to its gradient.
    betas : (float, float), default=(0.9, 0.999)
        Adam's.
    run_threshold : int, default=32
        A row with more lookups than this in a step has them summed in chunks.
    sort_in_forward : bool, default=True
        Sort the lookups for backward while forward runs, on a second stream.
    seed : int, optional
        For the initial tables and the rounding. By default it is drawn from torch's generator.
    step_in_backward : bool, optional
        None steps there, and raises if the loop scales, clips, accumulates or schedules. True steps there regardless.
        False only collects gradients, and is what an `EmbeddingOptimizer` sets.
    sparse : bool, default=True
        With optimizer=None, whether the tables' gradients are sparse tensors.

    Examples
    --------
    >>> from kernelproof import TableBatchedEmbeddingBag
    >>> bags = TableBatchedEmbeddingBag([(10, 2)], optimizer="sgd", lr=0.25)
    >>> _ = bags.tables()[0].fill_(1)
    >>> bags([3, 7, 3], [0, 2, 3]).sum().backward()  # this is the step
    >>> bags.tables()[0][[3, 7, 9], 0].tolist()
    [0.5, 0.75, 1.0]
    """

    _version = 1  # of the state dict

    @torch.inference_mode(False)  # its tensors are written to later
    def __init__(
        self,
        tables: Iterable[tuple[int, int]],
        pooling: str | None = "sum",
        optimizer: str | None = "rowwise_adagrad",
        lr: float = 0.01,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = True,
        bounds_check: str = "raise",
        feature_table_map: Iterable[int] | None = None,
        device: Device = None,
        *,
        weight_decay: float = 0.0,
        weight_decay_mode: str = "decoupled",
        betas: tuple[float, float] = (0.9, 0.999),
        run_threshold: int = 32,
        sort_in_forward: bool = True,
        seed: int | None = None,
        step_in_backward: bool | None = None,
        sparse: bool = True,
    ) -> None:
        super().__init__()
        layout = validate_layout(tables, feature_table_map, pooling)
        rule = validate_optimizer(optimizer, eps, betas, weight_decay, weight_decay_mode, stochastic_rounding)
        lr, place = validate_number("lr", lr), resolve_device(device)
        check_choice("dtype", dtype, DTYPES)
        check_choice("output_dtype", output_dtype, DTYPES)
        _check_options(bounds_check, run_threshold, sort_in_forward)
        step_in_backward = validate_step_in_backward(step_in_backward, rule)
        check_flag("sparse", sparse)
        if not sparse and rule.name is not None:
            raise ValueError(f"sparse=False needs optimizer=None: {rule.name!r} forms no gradient tensor")
        seed = int(torch.randint(2**63 - 1, (), device=place)) if seed is None else seed
        check_integer("seed", seed, 0, 2**63 - 1)

        shapes = layout.shapes
        generator = torch.Generator(place).manual_seed(int(seed) ^ _OWN_STREAM)
        self.weights = TensorList((_initial(shape, dtype, generator) for shape in shapes), trainable=rule.name is None)
        states = {
            name: TensorList(
                torch.zeros(rule.state_shape(*shape), dtype=torch.float32, device=place) for shape in shapes
            )
            for name in STATE_NAMES[rule.name]
        }
        self.state = State(states, lr, int(seed), place)
        # Autograd calls backward only on the way to a parameter. Freezing this one freezes the tables.
        self.anchor = None if rule.name is None else torch.nn.Parameter(torch.empty(0, device=place))
        self._engine = Engine(
            layout,
            rule,
            output_dtype,
            self.weights,
            self.state,
            bounds_check,
            int(run_threshold),
            bool(sort_in_forward),
            step_in_backward,
            bool(sparse),
        )
        self._engine.backend()  # its uploads would make the first step wait

    @torch.compiler.disable
    def forward(self, indices: Array, offsets: Array, per_sample_weights: Array = None) -> torch.Tensor:
        """Looks up and pools a batch.

        Parameters
        ----------
        indices : int32 or int64 array of shape (lookups,)
            The rows to look up, bag after bag.
        offsets : int32 or int64 array of shape (features × samples + 1,)
            Where each bag starts in `indices`, feature after feature, and then where the last one ends.
        per_sample_weights : float array of shape (lookups,), optional
            Multiplies each row before pooling. It gets a gradient if it asks for one.

        Returns
        -------
        torch.Tensor
            (samples, the features' widths side by side), or without pooling (lookups, width).

        Examples
        --------
        Two samples. The first table's bags are [3, 7] and [3], and the second's are [] and [4].

        >>> TableBatchedEmbeddingBag([(10, 8), (5, 4)])([3, 7, 3, 4], [0, 2, 3, 3, 4]).shape
        torch.Size([2, 12])
        """
        engine = self._engine
        batch = validate_batch(engine.layout, engine.state.steps.device, indices, offsets, per_sample_weights)
        if (wrapper := torch_internals.active_ddp_module()) is not None:
            self._refuse_replicas(wrapper)
        return look_up(engine, batch, self.anchor)

    def tables(self) -> list[torch.Tensor]:
        """The tables themselves: writing to one changes the module.

        Returns
        -------
        list of torch.Tensor
            Each table as (rows, width).

        Examples
        --------
        >>> TableBatchedEmbeddingBag([(10, 8), (5, 4)]).tables()[1].shape
        torch.Size([5, 4])
        """
        return [table.detach() for table in self.weights.tensors()]

    def optimizer_state(self) -> list[dict[str, torch.Tensor]]:
        """The optimizer's state itself, writable and in fp32.

        Returns
        -------
        list of dict
            For each table, "sum" for the Adagrads, or "exp_avg" and "exp_avg_sq" for Adam.

        Examples
        --------
        >>> TableBatchedEmbeddingBag([(10, 8)], optimizer="rowwise_adagrad").optimizer_state()[0]["sum"].shape
        torch.Size([10])
        """
        states = {name: state.tensors() for name, state in self.state.lists().items()}
        return [
            {name: state[table] for name, state in states.items()} for table in range(len(self._engine.layout.rows))
        ]

    @property
    def bounds_check(self) -> str:
        return self._engine.bounds_check

    @bounds_check.setter
    def bounds_check(self, value: str) -> None:
        _check_options(value, self.run_threshold, self.sort_in_forward)
        self._engine.bounds_check = value

    @property
    def run_threshold(self) -> int:
        return self._engine.run_threshold

    @run_threshold.setter
    def run_threshold(self, value: int) -> None:
        _check_options(self.bounds_check, value, self.sort_in_forward)
        self._engine.run_threshold = int(value)

    @property
    def sort_in_forward(self) -> bool:
        return self._engine.sort_in_forward

    @sort_in_forward.setter
    def sort_in_forward(self, value: bool) -> None:
        _check_options(self.bounds_check, self.run_threshold, value)
        self._engine.sort_in_forward = bool(value)

    def extra_repr(self) -> str:
        layout = self._engine.layout
        return (
            f"{len(layout.rows)} tables, {len(layout.feature_tables)} features, {sum(layout.rows):,} rows, "
            f"pooling={layout.pooling!r}, optimizer={self._engine.optimizer.name!r}, lr={self.lr}"
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.anchor is not None:
            hooks.require_averaged_buffers()

    def _refuse_replicas(self, wrapper: DistributedDataParallel) -> None:
        """It would overwrite every rank's tables with the first's, and it cannot average our gradients."""
        if not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.parameters())):
            return
        for name, module in wrapper.module.named_modules():
            if module is self.weights and f"{name}.0" not in wrapper.parameters_to_ignore:
                raise RuntimeError(
                    "DistributedDataParallel cannot train a TableBatchedEmbeddingBag: freeze it, or wrap only the rest "
                    "of the model"
                )

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        trial = fn(self.tables()[0].new_empty(0))
        check_choice("the tables' dtype", trial.dtype, DTYPES)
        resolve_device(trial.device)
        self._engine.release()
        anchor, had_gradient = self.anchor, isinstance(getattr(self.anchor, "grad", None), ProxyGradient)
        if anchor is not None and had_gradient:
            anchor.grad = None  # torch would convert it as a tensor
        super()._apply(fn, recurse)
        if self.anchor is not None and had_gradient:
            attach(self.anchor, self._engine)
        if self._engine.gradient is not None:
            self._engine.gradient.move(trial.device)
        self._engine.backend()
        return self

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, local_metadata: Mapping[str, Any], *rest: Any, **options: Any
    ) -> None:
        """torch would load the tensors that fit before it reports those that do not."""
        for name, own in self.state_dict(prefix=prefix).items():
            shape = getattr(state_dict.get(name, own), "shape", None)
            if shape != own.shape:
                raise ValueError(f"state_dict: {name} must have shape {tuple(own.shape)}, not {shape and tuple(shape)}")
        if local_metadata.get("assign_to_params_buffers"):
            self._engine.release()
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest, **options)


def _check_options(bounds_check: str, run_threshold: int, sort_in_forward: bool) -> None:
    check_choice("bounds_check", bounds_check, BOUNDS_CHECKS)
    check_integer("run_threshold", run_threshold, 1, MAX_RUN_THRESHOLD)
    check_flag("sort_in_forward", sort_in_forward)


def _initial(shape: tuple[int, int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    bound = shape[0] ** -0.5
    return torch.empty(shape, dtype=dtype, device=generator.device).uniform_(-bound, bound, generator=generator)
