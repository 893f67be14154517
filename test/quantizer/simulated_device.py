"""A pytest plugin that gives PyTorch a second device with real values, for want of a GPU.

It computes with the CPU's kernels, and is as strict as CUDA: an operator refuses a mix of devices,
NumPy refuses its tensors, and reading their memory directly is a segmentation fault. PyTorch cannot
unregister a device, so load this only into a process of its own.

A convolution cuts its operands to TF32, as cuDNN does by default. Beyond that it says nothing of
CUDA's own kernels. It lacks the fused recurrent cells and indexing with a Python list, and some
operators on complex numbers crash it.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE, CPU, aten = torch.device("simulated:0"), torch.device("cpu"), torch.ops.aten
#: Added to an address, it gives one that no process can read.
_UNREADABLE = 1 << 62
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
#: The operators that take tensors of both devices on CUDA too.
_MAY_MIX = (aten.index.Tensor, aten.index.Tensor_out, aten._index_put_impl_.default)
_allocations = []


def _moved(x, offset, device):
    """Returns the arguments of ``set_`` for a tensor's memory, at another address."""
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr() + offset, device, storage.nbytes()
    )
    return memory, x.storage_offset(), x.shape, x.stride()


def _on_host(x):
    if x.is_cpu:
        return x
    return torch.empty(0, dtype=x.dtype).set_(*_moved(x, -_UNREADABLE, CPU))


def _on_device(x, tensor=None):
    _allocations.append(x)
    tensor = torch._C._acc.create_empty_tensor((0,), x.dtype) if tensor is None else tensor
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, tensor, *_moved(x, _UNREADABLE, DEVICE)
    )
    return tensor


def _run_on_host(op, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if op not in _MAY_MIX and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    # What may be resized, as an empty `out` argument is, needs memory that PyTorch owns.
    is_resize = op is aten.resize_.default
    hosts = {
        id(x): _on_host(x).clone() if is_resize or not x.numel() else _on_host(x) for x in tensors
    }
    args, kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    # Python gets a number where C++ had wrapped one in a tensor.
    kinds = (str(each.type) for each in op._schema.arguments)
    args = [torch.as_tensor(x) if next(kinds) == "Tensor" else x for x in args]
    results = op(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))
    for x in tensors:
        if x.shape != hosts[id(x)].shape:
            _on_device(hosts[id(x)], x)
    given = {id(hosts[id(x)]): x for x in tensors}
    return tree_map_only(
        torch.Tensor, lambda x: given[id(x)] if id(x) in given else _on_device(x), results
    )


def _copy(source, destination, non_blocking=False):
    _on_host(destination).copy_(_on_host(source))
    return destination


def _as_tf32(x):
    if x.dtype != torch.float32:
        return x
    return _on_device((_on_host(x).view(torch.int32) & -(1 << 13)).view(torch.float32))


def _convolution(x, weight, *others):
    return _run_on_host(aten.convolution.default, _as_tf32(x), _as_tf32(weight), *others)


_any, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_any.fallback(_run_on_host, "PrivateUse1")
_aten.impl(aten._copy_from.default, _copy, "PrivateUse1")
_aten.impl(aten.convolution.default, _convolution, "PrivateUse1")
_backward = aten.convolution_backward.default
_aten.impl(_backward, lambda *xs: _run_on_host(_backward, *xs), "PrivateUse1")
# These only describe memory, and a view must keep its base's storage.
for _op in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
):
    _aten.impl(_op, lambda *xs, op=_op: op.redispatch(_CPU_KERNEL, *xs), "PrivateUse1")


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """Serves ``copy.deepcopy``, as a device that is written in Python has no allocator."""
    if storage.device != DEVICE:
        return clone(storage)
    return torch.empty(0, dtype=torch.uint8, device=DEVICE).set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = _clone_storage
