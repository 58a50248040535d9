"""Which operands CUDA lets an operation mix, and torch's words for those that it does not."""

from torch import Tensor

from ..machine import name_of
from ..tags import first_gpu_and_others, place_of, tensors_in, type_name
from .signature import Args, Kwargs


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They read only the shape or the value of any further tensor, wherever it is.
_FOLLOW_FIRST_ARGUMENT = _names(
    """
    view view_as reshape reshape_as expand expand_as broadcast_to resize_ resize_as_ unflatten narrow select
    repeat tile roll split split_with_sizes tensor_split chunk topk kthvalue tril triu fill_ pad one_hot
    """
)
_CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
_RECURRENT = _names("lstm gru rnn_tanh rnn_relu")

# Kernels that check their arguments one by one and accept no CPU scalar: the kernel's name, and its
# arguments in its own order, each with its position in the Python call.
_CHECKED_KERNELS: dict[str, tuple[str, dict[str, int]]] = {
    "addmm": ("addmm", {"self": 0, "mat1": 1, "mat2": 2}),
    "baddbmm": ("baddbmm", {"self": 0, "batch1": 1, "batch2": 2}),
    "batch_norm": ("native_batch_norm", {"input": 0, "weight": 1, "bias": 2}),
    "bmm": ("bmm", {"self": 0, "mat2": 1}),
    "cat": ("cat", {"tensors": 0}),
    "concat": ("cat", {"tensors": 0}),
    "cross_entropy_loss": ("nll_loss_forward", {"self": 0, "target": 1, "weight": 2}),
    "embedding": ("index_select", {"self": 0, "index": 1}),
    "gather": ("gather", {"self": 0, "index": 2}),
    "index_select": ("index_select", {"self": 0, "index": 2}),
    "layer_norm": ("native_layer_norm", {"input": 0, "weight": 2, "bias": 3}),
    "linear": ("addmm", {"self": 2, "mat1": 0, "mat2": 1}),
    "matmul": ("mm", {"self": 0, "mat2": 1}),
    "mm": ("mm", {"self": 0, "mat2": 1}),
    "nll_loss_nd": ("nll_loss_forward", {"self": 0, "target": 1, "weight": 2}),
    "stack": ("cat", {"tensors": 0}),
}
_CHECKED_KERNELS["__matmul__"] = _CHECKED_KERNELS["matmul"]
_TAKE_NO_CPU_SCALAR = _CHECKED_KERNELS.keys() | _names("hstack vstack dstack concatenate meshgrid equal")

# The position and keywords of arguments that may be anywhere, because the kernel moves or reads them.
_MOVED_BY_KERNEL = {
    "ctc_loss": ({1, 2, 3}, {"targets", "input_lengths", "target_lengths"}),
    **dict.fromkeys(("masked_fill", "masked_fill_"), ({2}, {"value"})),
}
_SCALAR_KEYWORDS = {"alpha", "beta"}
_WRITING_OPERATORS = _names(
    """
    __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__ __ixor__
    """
)


def follows_first_argument(name: str) -> bool:
    return name in _FOLLOW_FIRST_ARGUMENT


def check_mixed_operands(name: str, args: Args, kwargs: Kwargs) -> None:
    """Raise what CUDA raises for operands that are not all on one GPU, unless it accepts them."""
    if name in _RECURRENT:
        return _check_recurrent(args)
    free_positions, free_keywords = _MOVED_BY_KERNEL.get(name, (set(), set()))
    operands = tensors_in(arg for position, arg in enumerate(args) if position not in free_positions)
    operands += tensors_in(kwargs[key] for key in kwargs if key not in free_keywords | _SCALAR_KEYWORDS)
    written = tensors_in([kwargs.get("out")])
    if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        written += operands[:1]
    if name not in _TAKE_NO_CPU_SCALAR:
        operands = [t for t in operands if not is_cpu_scalar(t) or any(t is target for target in written)]
    gpu, others = first_gpu_and_others(operands)
    if gpu is not None and others:
        raise RuntimeError(_particular_message(name, args) or two_devices_message(operands))


def is_cpu_scalar(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and place_of(tensor) is None


def two_devices_message(operands: list[Tensor]) -> str:
    gpu, others = first_gpu_and_others(operands)
    return (
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{gpu} and {name_of(place_of(others[0]))}!"
    )


def kernel_message(kernel: str, arguments: list[tuple[str, Tensor]]) -> str | None:
    common = place_of(arguments[0][1]) if arguments else None
    for argument, tensor in arguments:
        if place_of(tensor) is not common:
            return (
                f"Expected all tensors to be on the same device, but got {argument} is on "
                f"{name_of(place_of(tensor))}, different from other tensors on {name_of(common)} "
                f"(when checking argument in method wrapper_CUDA_{kernel})"
            )
    return None


def _particular_message(name: str, args: Args) -> str | None:
    if name in _CONVOLUTIONS and len(args) > 1:
        inputs, weight = args[:2]
        if type_name(inputs) == type_name(weight):
            return kernel_message("cudnn_convolution", [("self", inputs), ("weight", weight)])
        message = f"Input type ({type_name(inputs)}) and weight type ({type_name(weight)}) should be the same"
        if place_of(inputs) is None:
            message += " or input should be a MKLDNN tensor and weight is a dense tensor"
        return message
    if name == "linear" and len(tensors_in(args)) == 2:
        name = "mm"
    if name not in _CHECKED_KERNELS:
        return None
    kernel, positions = _CHECKED_KERNELS[name]
    return kernel_message(
        kernel,
        [
            (label, t)
            for label, position in positions.items()
            for t in tensors_in(args[position : position + 1])
        ],
    )


def _check_recurrent(args: Args) -> None:
    is_packed = isinstance(args[3], list | tuple)
    if is_packed and place_of(args[1]) is not None:
        raise RuntimeError(f"batch_sizes tensor should be on CPU, but got {place_of(args[1])}")
    hidden, parameters = args[2:4] if is_packed else args[1:3]
    expected = place_of(args[0])
    for role, tensors in (("hidden", hidden), ("parameter", parameters)):
        for tensor in tensors_in([tensors]):
            if place_of(tensor) is not expected:
                raise RuntimeError(
                    f"Input and {role} tensors are not at the same device, found input tensor at "
                    f"{name_of(expected)} and {role} tensor at {name_of(place_of(tensor))}"
                )
