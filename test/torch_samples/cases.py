"""The samples of PyTorch's operators (``op_db``) and modules (``module_db``), each as a model."""

import functools
import itertools
import random

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_unflatten

INFOS = {info.full_name: info for info in op_db} | {info.name: info for info in module_db}
#: An operator's samples have the first of these types that it supports.
DTYPES = (torch.float32, torch.int32, torch.int64, torch.bool, torch.complex64)
MOST_CANDIDATES = 40


class Call(torch.nn.Module):
    """One sample as a model. Its tensors are the inputs, and all other arguments are fixed."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function = function
        leaves, self.spec = tree_flatten((args, kwargs), lambda x: isinstance(x, torch.Size))
        self.is_input = [isinstance(x, torch.Tensor) for x in leaves]
        self.fixed = [None if isinstance(x, torch.Tensor) else x for x in leaves]

    def forward(self, *inputs):
        given = iter(inputs)
        pairs = zip(self.is_input, self.fixed, strict=True)
        args, kwargs = tree_unflatten([next(given) if flag else x for flag, x in pairs], self.spec)
        return self.function(*args, **kwargs)


def _case(function, args, kwargs):
    tensors = [x for x in tree_flatten((args, kwargs))[0] if isinstance(x, torch.Tensor)]
    return Call(function, args, kwargs).eval(), tuple(x.detach().clone() for x in tensors)


def _module_case(info, sample):
    made, call = sample.constructor_input, sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).eval()
    if info.is_lazy:  # it has no weights before its first call
        module(*call.args, **call.kwargs)
    return _case(module, call.args, call.kwargs)


def cases(name, count):
    """Returns a seeded choice of an operator's or a module's samples, as functions to call."""
    info = INFOS[name]
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    if hasattr(info, "module_cls"):
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=False, training=False
        )
        makers = [functools.partial(_module_case, info, x) for x in samples if x.forward_input]
    else:
        dtype = next((x for x in DTYPES if x in info.supported_dtypes("cpu")), None)
        # Not sample_inputs(), which takes a third of a second to inspect the stack.
        every = info.sample_inputs_func(info, "cpu", dtype, False) if dtype else ()
        samples = itertools.islice(every, MOST_CANDIDATES)
        makers = [functools.partial(_case, info.op, (x.input, *x.args), x.kwargs) for x in samples]
    return random.Random(name).sample(makers, min(count, len(makers)))
