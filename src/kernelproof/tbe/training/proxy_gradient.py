"""A proxy for the tables' gradient in torch's training tools: the `grad` of `anchor`, a module's one, empty parameter.

What `GradScaler`, `clip_grad_norm_` and `zero_grad` do to it is passed on, and what cannot be passed on raises. So the
norm, which costs a pass over the lookups, is computed only for a loop that asks for it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from kernelproof._utils import torch_internals
from kernelproof.tbe.training.hooks import install_hooks, require_no_step

if TYPE_CHECKING:
    from kernelproof.tbe.engine import Engine

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_ALIASES = {"data", "detach", "view", "reshape", "flatten", "ravel", "contiguous", "float"}
_MULTIPLY, _DIVIDE = {"mul_", "multiply_", "__imul__"}, {"div_", "divide_", "true_divide_", "__itruediv__", "__idiv__"}
_WRITES = {"__iadd__", "__isub__", "__ipow__", "__setitem__", "all_reduce"}
_HARMLESS = {"requires_grad_", "detach_", "share_memory_"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
# These give, for a tensor that holds only the norm, what a loop goes on to make of the whole gradient.
_OF_THE_NORM = {"isfinite", "isnan", "isinf"}
_PRODUCTS = {"mul", "multiply", "div", "divide", "__mul__", "__rmul__", "__truediv__", "clamp", "clip"}
_EXPORTS = {"numpy", "tolist", "__array__"}


class ProxyGradient(torch.Tensor):
    engine: "Engine"
    age: int  # the engine's count of dropped gradients when this was made
    is_derived = False  # a changed copy, which matters only if the loop makes it the gradient

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        with torch_internals.DisableTorchFunctionSubclass():
            if name in ("__get__", "__set__"):
                return _attribute(func, *args)
            if name.startswith(("_foreach_", _UNSCALE)):
                return _for_each(func, name, args, kwargs)
            if args and isinstance(args[0], cls) and (result := args[0]._call(name, args[1:], kwargs)) is not None:
                return result
            result = func(*args, **kwargs)
            if name in _EXPORTS or (type(result) is torch.Tensor and not name.endswith("_like")):
                _refuse_reading(name, [*args, *kwargs.values()])
            return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<the gradient of an embedding bag's tables>"

    def _call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
        """None for a call that the empty tensor is left to answer."""
        engine = self.engine
        if name in _ALIASES:
            return self
        if name == "zero_":
            engine.zero_gradient(in_place=True)
            return self
        if name in _MULTIPLY or name in _DIVIDE:
            require_no_step(engine, "clips or scales the gradients")
            if len(args) != 1 or kwargs or (isinstance(args[0], torch.Tensor) and args[0].numel() != 1):
                raise _unsupported(f"{name} by anything but a number")
            if engine.gradient is not None:
                engine.gradient.scale(args[0] if name in _MULTIPLY else 1 / args[0])
            return self
        if name in _WRITES or (name.endswith("_") and not name.endswith("__") and name not in _HARMLESS):
            require_no_step(engine, f"changes the gradients with {name}")
            if engine.gradient is not None:
                raise _unsupported(name)
        if name in _NORMS:
            order = args[0] if args else kwargs.get("p", kwargs.get("ord"))
            return engine.gradient_norm(2.0 if order in (None, "fro") else float(order))
        if name in _OF_THE_NORM:
            return getattr(torch, name)(engine.gradient_norm(2.0)[None])
        if engine.gradient is not None and (name == "square" or (name in ("pow", "__pow__") and args == (2,))):
            return engine.gradient_norm(2.0).square().as_subclass(_Squares)
        if name in _PRODUCTS and not engine.collects:
            derived = _proxy(self, engine)
            derived.is_derived = True
            return derived
        return None

    def _unscale(self, found_inf: torch.Tensor, inverse_loss_scale: torch.Tensor) -> None:
        require_no_step(self.engine, "scales its loss")
        if (gradient := self.engine.gradient) is not None:
            found_inf.masked_fill_(~gradient.factor()[0].isfinite(), 1)
            gradient.unscale(inverse_loss_scale)


class _Squares(torch.Tensor):
    """A gradient's squares, of which only the sum is known."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.__name__ not in ("sum", "__get__"):
            raise _unsupported(f"{func.__name__} of its squares")
        with torch_internals.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


# Without this, one such gradient would make `clip_grad_norm_` take all the others one at a time.
torch_internals.foreach_supported_types.append(ProxyGradient)


def attach(anchor: torch.Tensor, engine: "Engine") -> None:
    """A plain gradient is `DistributedDataParallel`'s, which may insist on its memory."""
    if not isinstance(present := anchor.grad, ProxyGradient):
        anchor.grad = _proxy(anchor if present is None else present, engine)
        install_hooks()


def notice_zero_grad(anchor: torch.Tensor, engine: "Engine") -> None:
    """Nothing tells us when a loop sets the gradient to None, or to a tensor of its own."""
    if not isinstance(gradient := anchor.grad, ProxyGradient):
        engine.zero_gradient()
    elif engine.collects and gradient.age != engine.gradients_dropped:
        anchor.grad = None
        raise _unsupported("putting it back after zero_grad")


def _proxy(empty: torch.Tensor, engine: "Engine") -> ProxyGradient:
    gradient = empty.detach().as_subclass(ProxyGradient)
    gradient.engine, gradient.age = engine, engine.gradients_dropped
    return gradient


def _attribute(access: Any, gradient: ProxyGradient, *value: Any) -> Any:
    name = getattr(access.__self__, "__name__", None)
    if name == "data" and value and value[0] is not gradient:
        raise _unsupported("assigning to data")
    if name == "data":
        return None if value else gradient
    return torch.float32 if name == "dtype" else access(gradient, *value)  # whatever `.half()` made of the parameter


def _for_each(func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Takes the anchors out of a call on a list of tensors, and answers for each in its place."""

    def pick(places: list[int]) -> list[Any]:
        return [[each[place] for place in places] if isinstance(each, list | tuple) else each for each in args]

    answers: dict[int, torch.Tensor] = {}
    for place, tensor in enumerate(args[0]):
        if isinstance(tensor, ProxyGradient) and name == _UNSCALE:
            tensor._unscale(*args[1:])
            answers[place] = tensor
        elif isinstance(tensor, ProxyGradient):
            own = tuple(each[place] if isinstance(each, list | tuple) else each for each in args[1:])
            if (answer := tensor._call(name.removeprefix("_foreach_"), own, kwargs)) is not None:
                answers[place] = answer
    others = [place for place in range(len(args[0])) if place not in answers]
    _refuse_reading(name, rest := pick(others))
    answers |= zip(others, (func(*rest, **kwargs) if others else None) or (), strict=False)
    return None if name.endswith("_") else tuple(answers[place] for place in range(len(args[0])))


def _refuse_reading(name: str, arguments: Sequence[Any]) -> None:
    """After a step in backward no gradient is left, and the empty tensor says so truly."""
    for argument in arguments:
        for tensor in argument if isinstance(argument, list | tuple) else (argument,):
            if isinstance(tensor, ProxyGradient) and tensor.engine.gradient is not None:
                raise _unsupported(name)


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"the gradient of an embedding bag's tables is not a tensor, so {what} cannot be applied to it. It can be "
        "zeroed, scaled in place and asked for its norm. For anything else, use optimizer=None with sparse=False"
    )
