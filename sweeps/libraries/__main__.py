import sys

from .. import environment  # noqa: F401
from ..command import main
from .catalogue import subjects
from .installing import make_importable

make_importable()
sys.exit(main("libraries", subjects()))
