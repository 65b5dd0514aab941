"""Everything private that the project takes from torch's modules, so that a new torch is checked against one file.

Names are bound, not wrapped, since several are called on every launch and a Python frame would show there.
Subclasses of `Module` and `Optimizer` still override and read their base's private members in place.
"""

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._foreach_utils import _foreach_supported_types

# CUDA. The public forms of the first three cost microseconds more, and serve builds without CUDA, which lack these.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
cuda_synchronize: Callable[[], None] = getattr(torch._C, "_cuda_synchronize", lambda: torch.cuda.synchronize())
cuda_sleep = torch.cuda._sleep
is_in_bad_fork = torch.cuda._is_in_bad_fork
assert_async = torch._assert_async

# Tensors
version_counter: Callable[[torch.Tensor], int] = attrgetter("_version")
DisableTorchFunctionSubclass = torch._C.DisableTorchFunctionSubclass
foreach_mul_ = torch._foreach_mul_
foreach_supported_types = _foreach_supported_types

# The dispatcher
AutoDispatchBelowAutograd = torch._C._AutoDispatchBelowAutograd
DispatchKey, DispatchKeySet = torch._C.DispatchKey, torch._C.DispatchKeySet
ExcludeDispatchKeyGuard = torch._C._ExcludeDispatchKeyGuard
after_autograd_keyset = torch._C._after_autograd_keyset
are_functorch_transforms_active = torch._C._are_functorch_transforms_active
operator_schema = attrgetter("_schema")

# Autograd
any_requires_grad = torch._C._any_requires_grad
current_graph_task_id = torch._C._current_graph_task_id
forward_ad_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level")
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
will_engine_execute_node = torch._C._will_engine_execute_node

# The training loop
active_ddp_module: Callable[[], Any] = partial(getattr, DistributedDataParallel, "_active_ddp_module")
optimizer_pre_hooks, optimizer_post_hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
profiler_enabled = torch.autograd._profiler_enabled


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor itself, or a sparse one's values, coalesced or not."""
    return tensor._values() if tensor.is_sparse else tensor


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether any tensor but this one and its base has its memory."""
    storage, own = tensor.untyped_storage(), 2 + (tensor._base is not None)
    return torch._C._storage_Use_Count(storage._cdata) > own


def sparse_rows(rows: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A coalesced COO tensor from distinct, rising rows, by the operator under `torch.sparse_coo_tensor`.

    In torch 2.11 and 2.12 that function warns, whatever it is passed, unless a process-wide setting has been made.
    """
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        1, 1, shape, rows[None], values, dtype=values.dtype, layout=torch.sparse_coo, device=values.device,
        is_coalesced=True,
    )  # fmt: skip


# Dynamo takes seconds to import, so it is left to those who compile.
def in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def maybe_mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
