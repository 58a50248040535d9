import sys

from .. import environment  # noqa: F401
from .installing import enter_environment

enter_environment()

from ..command import main  # noqa: E402
from .catalogue import subjects  # noqa: E402

sys.exit(main("vision_and_graphs", subjects()))
