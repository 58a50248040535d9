"""What ddpfix knows about other frameworks: one file each, and one line in `INTEGRATIONS`."""

from .accelerate import Accelerate
from .base import ForwardObserver, Integration
from .deepspeed import DeepSpeed
from .fsdp import Fsdp
from .lightning import Lightning
from .quantization import Quantization
from .transformers import Transformers

__all__ = ["INTEGRATIONS", "ForwardObserver", "Integration"]

INTEGRATIONS: tuple[Integration, ...] = (
    Transformers(),
    Accelerate(),
    Lightning(),
    DeepSpeed(),
    Fsdp(),
    Quantization(),
)
