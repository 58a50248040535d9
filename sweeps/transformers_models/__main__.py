import sys

from .. import environment  # noqa: F401
from ..command import main
from .catalogue import subjects

sys.exit(main("transformers_models", subjects()))
