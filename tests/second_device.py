"""A stand-in for a second GPU. Its tensors compute on the CPU, but refuse to mix with the CPU's own."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = "lazy"  # a type of device that needs no driver
aten = torch.ops.aten


class Elsewhere(torch.Tensor):
    def __new__(cls, held):
        shape = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = cls._make_wrapper_subclass(cls, held.shape, **shape, device=DEVICE)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()


def run(function, args, kwargs):
    # As with a GPU, a copy may cross devices, and so may a single number and an index that is on the CPU.
    operands = args[0] if function in (aten.copy_.default, aten.index.Tensor) else (args, kwargs)
    tensors = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]
    places = {isinstance(x, Elsewhere) for x in tensors if x.dim() or isinstance(x, Elsewhere)}
    if len(places) > 1:
        raise RuntimeError(f"{function} got tensors on two devices")
    if kwargs.get("device") is not None:
        places, kwargs = {kwargs["device"].type == DEVICE}, kwargs | {"device": torch.device("cpu")}
    held, keywords = tree_map_only(Elsewhere, lambda x: x.held, (args, kwargs))
    result = function(*held, **keywords)
    if function._schema.is_mutable:
        return args[0]
    return tree_map_only(torch.Tensor, Elsewhere, result) if True in places else result


class SecondDevice(TorchDispatchMode):
    """Within it, tensors can be made on `DEVICE` and moved there."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})
