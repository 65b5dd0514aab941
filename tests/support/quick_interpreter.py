"""Spares Triton's interpreter work that changes no result and would take most of its time, and fuses its `fma`."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def install():
    _patch_the_language_once_a_launch()
    _remember_numpy_types()
    interpreter.InterpreterBuilder.create_fma = _fma
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # it would work out whether each integer operation overflows, and drop the answer
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _fma(builder, x, y, z):
    """Its own rounds the product, which a GPU does not."""
    return interpreter.TensorHandle((x.data.astype("float64") * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


def _patch_the_language_once_a_launch():
    """Not again at each call of a helper."""
    patched, patch, launch = {}, interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remember_numpy_types():
    """It builds its table of them for each value."""
    look_up = interpreter._get_np_dtype
    of_scalar = functools.cache(look_up)
    interpreter._get_np_dtype = lambda dtype: of_scalar(dtype) if type(dtype) is tl.dtype else look_up(dtype)
