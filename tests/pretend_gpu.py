"""A pretend GPU: the real CUDA branches run on the CPU, on storages that are marked as being on the device.

It fails as a GPU does on mixed devices and on `numpy()`, and it counts the calls that would wait for the device.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
MAY_MIX = {"__getitem__", "__setitem__", "copy_", "__set__", "index_put", "_has_compatible_shallow_copy_type"}
WAITS = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "bincount"}


def on_gpu(value):
    return getattr(value.untyped_storage(), "on_gpu", False)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and not torch.nn.parameter.is_lazy(leaf)]


def marked(value, flag=True):
    for tensor in tensors_in(value):
        tensor.untyped_storage().on_gpu = flag
    return value


class Placement(TorchFunctionMode):
    """Answers where a tensor is, moves it, and refuses what a GPU refuses."""

    def __init__(self):
        super().__init__()
        self.waits, self.uploads = [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        inputs = tensors_in((args, kwargs))
        here = bool(inputs) and on_gpu(inputs[0])
        if name == "__get__" and here:
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if function.__self__.__name__ in answers:
                return answers[function.__self__.__name__]
        if name in ("to", "cpu", "cuda"):
            return self.moved(name, here, args, kwargs)
        if name in ("numpy", "__array__") and here:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "tolist" and here:
            self.waits.append(name)
        if name != "_parse_to" and kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            there = torch.device(kwargs["device"]).type == "cuda"
            made = function(*args, **kwargs | {"device": "cpu"})
            return marked(made.clone() if name == "as_tensor" and here != there else made, there)
        places = {on_gpu(tensor) for tensor in inputs if tensor.ndim}
        indexes_the_host = name in ("__getitem__", "__setitem__") and not here and any(map(on_gpu, tensors_in(args[1])))
        if (len(places) > 1 and name not in MAY_MIX) or indexes_the_host:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        result = function(*args, **kwargs)
        if name == "backward":
            return result
        return marked(result) if True in places and name not in MAY_MIX else result

    def moved(self, name, here, args, kwargs):
        tensor, *rest = args
        given = next((value for value in (*rest, kwargs.get("other")) if isinstance(value, Tensor)), None)
        copy = kwargs.pop("copy", False)
        device, dtype = torch._C._nn._parse_to(*rest, **kwargs)[:2] if name == "to" else (torch.device(name), None)
        there = on_gpu(given) if given is not None else here if device is None else device.type == "cuda"
        self.uploads += there and not here
        self.waits += ["a copy to the host"] * (here and not there and not kwargs.get("non_blocking"))
        return marked(tensor.to(dtype or tensor.dtype, copy=copy or here != there), there)


class Operations(TorchDispatchMode):
    """Marks what is computed from the device's tensors, in the backward pass too, and notes the waits."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            name, result = operation.overloadpacket.__name__, operation(*args, **kwargs or {})
            here = any(map(on_gpu, tensors_in((args, kwargs)))) and name != "copy_"
            by_mask = name == "index" and any(index.dtype == torch.bool for index in tensors_in(args[1]))
            if here and (name in WAITS or by_mask):
                self.waits.append(name)
            return marked(result) if here else result


@contextmanager
def pretend_gpu(bf16=True):
    """Yields an object with the `waits` so far, and the number of `uploads`."""
    answers = {"is_available": True, "is_bf16_supported": bf16, "current_device": 0, "mem_get_info": (1 << 32, 1 << 32)}
    answers |= {"memory_reserved": 0, "memory_allocated": 0, "is_current_stream_capturing": False}
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        for name in ("device", "device_of"):
            patch.setattr(torch.cuda, name, nullcontext)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
        patch.setattr(Tensor, "pin_memory", lambda tensor: tensor)
        with Placement() as gpu, Operations(gpu.waits):
            yield gpu
