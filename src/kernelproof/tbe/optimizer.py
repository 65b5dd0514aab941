"""The torch optimizer that runs the tables' fused update."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from kernelproof.tbe.base import EmbeddingModule
from kernelproof.tbe.storage import State
from kernelproof.tbe.training import dense_optimizer, hooks
from kernelproof.tbe.training.proxy_gradient import notice_zero_grad
from kernelproof.tbe.update_rule import Optimizer, validate_number, validate_optimizer

_PREFIX = "state."  # of the optimizer's keys in a module's state dict


class EmbeddingOptimizer(torch.optim.Optimizer):
    """Steps the tables of every embedding bag in a model, each by its own rule. From now on `backward` only collects.

    Parameters
    ----------
    model : torch.nn.Module or list of them
        A `TableBatchedEmbeddingBag`, a `ShardedEmbeddingBag`, or a module that contains some.
    dense : torch.optim.Optimizer, optional
        The optimizer of the model's other parameters. It becomes part of this one, so that one `step()`, one
        scheduler and one `GradScaler` verdict serve the whole model. It may have been given all the parameters.

    Examples
    --------
    >>> import torch
    >>> from kernelproof import EmbeddingOptimizer, TableBatchedEmbeddingBag
    >>> bags = TableBatchedEmbeddingBag([(10, 4)], device="cpu")
    >>> model = torch.nn.ModuleDict({"bags": bags, "head": torch.nn.Linear(4, 1)})
    >>> optimizer = EmbeddingOptimizer(model, torch.optim.AdamW(model.parameters()))
    >>> model.head(model.bags([3, 7], [0, 2])).sum().backward()
    >>> norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    >>> optimizer.step()
    >>> optimizer.zero_grad()
    """

    steps_tables = True
    _step_supports_amp_scaling = True  # `GradScaler` then leaves the skipping to `step`, and does not wait for the GPU

    def __init__(
        self, model: torch.nn.Module | Iterable[torch.nn.Module], dense: torch.optim.Optimizer | None = None
    ) -> None:
        modules = _modules_in(model)
        if dense is not None and (
            not isinstance(dense, torch.optim.Optimizer) or isinstance(dense, EmbeddingOptimizer)
        ):
            raise TypeError(f"dense must be a torch optimizer of the other parameters, not {type(dense).__name__}")
        self.dense, self._modules, self._groups = None, modules, [_Group.of(module) for module in modules]
        # A scheduler that cycles momentum looks in the defaults for its name.
        settings = {name: value for name, value in self._groups[0].items() if name != "params"}
        super().__init__(self._groups, settings)
        if dense is not None:
            dense_optimizer.adopt(dense, [group["params"][0] for group in self._groups])
            self.dense, self.defaults = dense, dense.defaults
        for module, group in zip(modules, self._groups, strict=True):
            module.step_in_backward = False
            group.apply_lr()
        self._link()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"dense": self.dense, "_modules": self._modules, "_groups": self._groups}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Gives ordinary parameters to the dense optimizer.

        Parameters
        ----------
        param_group : dict
            "params", and any of the dense optimizer's options.

        Examples
        --------
        >>> bags = TableBatchedEmbeddingBag([(10, 4)])
        >>> optimizer = EmbeddingOptimizer(bags, torch.optim.SGD(torch.nn.Linear(4, 1).parameters()))
        >>> optimizer.add_param_group({"params": torch.nn.Linear(4, 1).parameters(), "lr": 0.5})
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.001, 0.5, 0.01]
        """
        if isinstance(param_group, _Group):
            self.param_groups.append(param_group)
        elif self.dense is None:
            raise ValueError("param_group: other parameters need an optimizer of their own, given as `dense`")
        else:
            self.dense.add_param_group(param_group)
            self._link()

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the tables' collected gradients, and zeroes the dense optimizer's.

        Parameters
        ----------
        set_to_none : bool, default=True
            As for torch's optimizers.

        Examples
        --------
        >>> optimizer = EmbeddingOptimizer(bags := TableBatchedEmbeddingBag([(10, 4)]))
        >>> bags([3], [0, 1]).sum().backward()
        >>> optimizer.zero_grad()
        >>> float(torch.nn.utils.clip_grad_norm_(bags.parameters(), 1.0))
        0.0
        """
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)
        for module, group in zip(self._modules, self._groups, strict=True):
            module._engine.zero_gradient(in_place=not set_to_none)
            if set_to_none:
                group["params"][0].grad = None

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        # torch's wrapper takes the host as long as the update does, and serves only hooks and the profiler.
        """Steps the dense parameters, and then the tables with all that they have collected since `zero_grad`.

        Parameters
        ----------
        closure : callable, optional
            Evaluates the model and returns the loss.

        Returns
        -------
        loss or None
            What `closure` returned.

        Examples
        --------
        >>> optimizer = EmbeddingOptimizer(bags := TableBatchedEmbeddingBag([(2, 1)], optimizer="sgd", lr=0.25))
        >>> _ = bags.tables()[0].fill_(1)
        >>> for _ in range(2):
        ...     bags([0], [0, 1]).sum().backward()
        >>> optimizer.step()
        >>> bags.tables()[0].tolist()
        [[0.5], [1.0]]
        """
        if self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or hooks.is_observed():
            return self.profile_hook_step(EmbeddingOptimizer._step)(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        hooks.check_loss_scale(self)  # for any tables that are not this optimizer's
        loss_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for module, group in zip(self._modules, self._groups, strict=True):
            _take_settings(module, group)
        if self.dense is not None:
            if self.dense.param_groups[0] is not self.param_groups[0]:
                raise RuntimeError("the dense optimizer has loaded a state behind this one: load it through this one")
            dense_optimizer.step(self.dense, loss_scale, found_inf)
        with torch.no_grad():
            for module in self._modules:
                if (gradient := module._engine.gradient) is not None:
                    if loss_scale is not None:
                        gradient.unscale(dense_optimizer.inverse(loss_scale))
                    if isinstance(found_inf, torch.Tensor):
                        gradient.scale(torch.where(found_inf > 0, torch.nan, 1))
                    module._engine.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The dense optimizer's state, and a group and a state for each module.

        Returns
        -------
        dict
            "state" and "param_groups", as for torch's optimizers. Its tensors are the modules' own.

        Examples
        --------
        >>> sorted(EmbeddingOptimizer(TableBatchedEmbeddingBag([(10, 4)])).state_dict()["state"][0])
        ['seed', 'steps', 'sum.0']
        """
        packed = super().state_dict()
        state = {} if self.dense is None else dict(self.dense.state_dict()["state"])
        for module, group in zip(self._modules, packed["param_groups"][-len(self._groups) :], strict=True):
            own = {key.removeprefix(_PREFIX): value for key, value in module.state_dict().items() if _is_state(key)}
            state[group["params"][0]] = own
        return packed | {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state of the dense optimizer and of every module, but not the tables.

        Parameters
        ----------
        state_dict : dict
            From `state_dict` of an optimizer with the same groups, tables and sharding.

        Examples
        --------
        >>> saved = EmbeddingOptimizer(TableBatchedEmbeddingBag([(10, 4)], lr=0.5)).state_dict()
        >>> EmbeddingOptimizer(bags := TableBatchedEmbeddingBag([(10, 4)])).load_state_dict(saved)
        >>> bags.lr
        0.5
        """
        groups, state, count = state_dict["param_groups"], dict(state_dict["state"]), len(self._groups)
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError(
                "state_dict has other parameter groups than this optimizer. Load the state of a plain torch optimizer "
                "into that optimizer, before giving it to EmbeddingOptimizer"
            )
        wanted = []
        for module, group in zip(self._modules, groups[-count:], strict=True):
            own = module.state_dict()
            saved = {_PREFIX + key: value for key, value in state.pop(group["params"][0], {}).items()}
            shapes = {key: value.shape for key, value in own.items() if _is_state(key)}
            if {key: value.shape for key, value in saved.items()} != shapes:
                raise ValueError("state_dict is of other tables, another optimizer or another sharding")
            wanted.append(own | saved)
        if self.dense is not None:
            self.dense.load_state_dict({"state": state, "param_groups": groups[:-count]})
        super().load_state_dict({"state": {}, "param_groups": groups})
        for module, group, loaded, own in zip(
            self._modules, self._groups, self.param_groups[-count:], wanted, strict=True
        ):
            module.load_state_dict(own)
            group.update(loaded)
            group.apply_lr()
        self._link()

    def _link(self) -> None:
        """The dense optimizer's groups are shared, so that a scheduler of this one reaches them."""
        self.param_groups = [*(() if self.dense is None else self.dense.param_groups), *self._groups]
        if self.dense is not None:
            self.state = self.dense.state
        for module, group in zip(self._modules, self._groups, strict=True):
            module._group = group


class _Group(dict[str, Any]):
    """A module's parameter group. A rate that a scheduler writes here reaches the device, and so a captured graph."""

    state: State

    @classmethod
    def of(cls, module: EmbeddingModule) -> "_Group":
        rule: Optimizer = module._engine.optimizer  # older pickles look this class up in this module
        group = cls(
            params=[module.anchor],
            lr=module._engine.state.chosen_lr,
            betas=rule.betas,
            eps=rule.eps,
            weight_decay=rule.weight_decay,
        )
        group.state = module._engine.state
        return group

    def __reduce__(self) -> tuple[Any, ...]:
        return _Group, (), {"items": dict(self), "state": self.state}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.update(saved["items"])
        self.state = saved["state"]

    @torch.compiler.disable
    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, _validate_lr(value) if key == "lr" else value)
        self.apply_lr()

    def apply_lr(self) -> None:
        if self["lr"] != self.state.host_lr:
            self.state.set_lr(_validate_lr(self["lr"]))


def _validate_lr(value: Any) -> float:
    return validate_number("lr", value.item() if isinstance(value, torch.Tensor) else value)


def _modules_in(model: torch.nn.Module | Iterable[torch.nn.Module]) -> list[EmbeddingModule]:
    models = list(model) if isinstance(model, Iterable) and not isinstance(model, torch.nn.Module) else [model]
    if not all(isinstance(each, torch.nn.Module) for each in models):
        raise TypeError("model must be a module or a list of modules, not their parameters")
    found = dict.fromkeys(part for each in models for part in each.modules() if isinstance(part, EmbeddingModule))
    modules = [module for module in found if module._engine.optimizer.name is not None]
    if not modules:
        raise ValueError("model has no embedding bag with an optimizer. With optimizer=None, use one of torch's")
    if any(module.step_in_backward for module in modules):
        raise ValueError("model has an embedding bag with step_in_backward=True, which leaves no step to take")
    return modules


def _take_settings(module: EmbeddingModule, group: _Group) -> None:
    engine, (anchor,) = module._engine, group["params"]
    if not (engine.collects and group["params"][0] is module.anchor):
        raise RuntimeError(
            "an embedding bag's parameter has been replaced, or its step_in_backward set, since this optimizer was "
            "made: make it again"
        )
    notice_zero_grad(anchor, engine)
    group.apply_lr()
    rule = engine.optimizer
    if (settings := (group["eps"], group["betas"], group["weight_decay"])) != (rule.eps, rule.betas, rule.weight_decay):
        engine.configure(validate_optimizer(rule.name, *settings, rule.decay_mode, rule.stochastic_rounding))


def _is_state(key: str) -> bool:
    return key.startswith(_PREFIX) and key != "state.lr"
