"""An emulated accelerator. It computes on the CPU, under the rules of CUDA and of MPS.

It refuses to mix its tensors with the CPU's, to become a numpy array, and to hold float64.
`install` changes torch irreversibly, through private APIs, so it needs a separate process.
"""

import functools

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "strict"
DEVICE = f"{NAME}:0"
IS_SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
# CUDA lets these take their indices from the CPU.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# These have no tensor among their arguments, so they never reach __torch_dispatch__.
FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.triu_indices.default),
)
_libraries = []  # Kernels are unregistered when their Library is garbage-collected.


class StrictTensor(torch.Tensor):
    """Claims to be on the device, and keeps its values in the CPU tensor `on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, on_cpu):
        if on_cpu.dtype == torch.float64:
            raise TypeError(f"{DEVICE} has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            on_cpu.shape,
            strides=on_cpu.stride(),
            storage_offset=on_cpu.storage_offset(),
            dtype=on_cpu.dtype,
            device=DEVICE,
        )
        tensor.on_cpu = on_cpu
        return tensor

    def __repr__(self):
        return f"StrictTensor({self.on_cpu})"

    def tolist(self):
        return self.on_cpu.tolist()

    def numpy(self, *args, **kwargs):
        raise TypeError(f"cannot convert a {DEVICE} tensor to numpy: call cpu() first")

    __array__ = numpy

    def __deepcopy__(self, memo):
        clone = StrictTensor(self.on_cpu.clone()).requires_grad_(self.requires_grad)
        memo[id(self)] = clone
        clone._is_param = getattr(self, "_is_param", False)
        return clone

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        _require_one_device(operation, args[0], tensors)
        target = kwargs.get("device")
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        cpu_args, cpu_kwargs = tree_map_only(StrictTensor, _unwrap, (args, kwargs))
        results = operation(*cpu_args, **cpu_kwargs)
        if target is not None and target.type == "cpu":
            return results
        mutable_inputs = {}
        if operation._schema.is_mutable:
            mutable_inputs = {id(_unwrap(tensor)): tensor for tensor in tensors}

        def wrap(result):
            original = mutable_inputs.get(id(result))
            if original is None:
                return StrictTensor(result)
            if (original.shape, original.stride()) == (result.shape, result.stride()):
                return original
            return return_and_correct_aliasing(operation, args, kwargs, StrictTensor(result))

        return tree_map_only(torch.Tensor, wrap, results)


def _unwrap(tensor):
    return tensor.on_cpu if isinstance(tensor, StrictTensor) else tensor


def _require_one_device(operation, first, tensors):
    if operation.overloadpacket is aten.copy_:
        return
    cpu_tensors = [
        tensor for tensor in tensors if not isinstance(tensor, StrictTensor) and tensor.ndim
    ]
    if operation.overloadpacket in INDEXING and isinstance(first, StrictTensor):
        cpu_tensors = [tensor for tensor in cpu_tensors if tensor.is_floating_point()]
    is_first_on_cpu = isinstance(first, torch.Tensor) and not isinstance(first, StrictTensor)
    if cpu_tensors or (operation._schema.is_mutable and is_first_on_cpu):
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")


def _create(factory, *args, **kwargs):
    return StrictTensor(factory(*args, **{**kwargs, "device": torch.device("cpu")}))


def _copy(source, target, non_blocking=False):
    _unwrap(target).copy_(_unwrap(source))
    return target


def _compute_lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    """torch expects every device but the CPU to have this fused kernel."""
    gates = input_gates + hidden_gates + input_bias + hidden_bias
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def install():
    """Register the device, so that every command accepts `--device strict:0`."""

    class Backend(backend_registration._DummyBackendModule):
        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    # It has no streams to wait for, and no pinned memory.
    torch.accelerator.is_available = lambda: False
    torch.accelerator.current_accelerator = lambda *args, **kwargs: None
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for factory in FACTORIES:
        library.impl(factory, functools.partial(_create, factory), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    library.impl("_thnn_fused_lstm_cell", _compute_lstm_cell, "AutogradPrivateUse1")
