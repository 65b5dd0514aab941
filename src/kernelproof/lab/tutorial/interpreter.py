"""Triton for a notebook's own kernels: compiled on a GPU, and interpreted without one."""

import os
from importlib import reload
from importlib.util import find_spec
from typing import Any, NoReturn

from kernelproof.lab.bench.benchmark import Unavailable
from kernelproof.lab.run import Run


def import_triton(run: Run) -> tuple[Any, Any]:
    """`triton` and `triton.language`, with kernels run by the interpreter if the run has no GPU.

    Parameters
    ----------
    run : Run

    Returns
    -------
    triton, tl : module
        Where Triton is not installed, stand-ins with which a kernel can be defined, and is left out when launched.

    Examples
    --------
    >>> triton, tl = import_triton(run)  # doctest: +SKIP
    """
    if not find_spec("triton"):
        return _Missing(), _Missing()
    import triton
    import triton.language as tl

    compiles = isinstance(tl.zeros, triton.JITFunction)
    if run.on_gpu and not compiles:
        raise ValueError("device: Triton is in its interpreter. Restart the kernel, without TRITON_INTERPRET")
    if run.on_gpu:
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default, of whose change Triton 3.9 warns
    elif compiles:
        os.environ["TRITON_INTERPRET"] = "1"
        for module in tl.standard, tl.random, tl:  # their own kernels, such as tl.sum, read it as they are defined
            reload(module)
        if triton.__version__.startswith("3.6."):
            _mend_loop_bounds()
    return triton, tl


def _mend_loop_bounds() -> None:
    """Triton 3.6, which torch 2.10 and 2.11 bring, calls `int` on an array of one element. NumPy 2.4 refuses that."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


class _Missing:
    def __getattr__(self, name: str) -> "_Missing":
        return self

    def jit(self, function: object) -> "_Missing":
        return self

    def __call__(self, *arguments: Any) -> NoReturn:
        raise Unavailable("needs Triton, which is built for Linux: pip install triton")

    __getitem__ = __call__
