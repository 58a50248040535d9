"""What can be wrong with a script's data. These findings are advice: they never raise under `strict`."""

from ..epochs.repeats import REPEATED_SAMPLES
from ..reporting import Finding, Reporter, Rule

DATASETS_DIFFER = Rule(
    name="datasets-differ",
    what="The ranks gave different data sets to `shard`.",
    why="Each takes its share as if all had the same, so some samples are never seen, and one rank may train "
    "on what another holds out.",
    example="random.shuffle(files)  # with no seed\ntrain, valid = files[100:], files[:100]",
    remedy="Seed every rank alike before the data is listed or split, as in `random.seed(0)` and "
    "`torch.manual_seed(0)`. If each rank has data of its own on purpose, leave shard out.",
    patched=False,
)
LIST_OF_SAMPLES = Rule(
    name="list-of-samples",
    what="`gather` was given a list or tuple with one item of tensors for each sample.",
    why="It looks into lists and tuples, so it concatenates each rank's first sample into one item, each "
    "rank's second into the next, and so on.",
    example="detections = model(images)  # a list, with a dict for each image\nddpfix.gather(detections)",
    remedy="Stack the samples, or gather a list of NumPy arrays, as in "
    "`ddpfix.gather([each.cpu().numpy() for each in samples])`.",
    patched=False,
)

RULES = (DATASETS_DIFFER, LIST_OF_SAMPLES, REPEATED_SAMPLES)

_REPORTER = Reporter("the script")


def advise(finding: Finding) -> None:
    _REPORTER.advise(finding)
