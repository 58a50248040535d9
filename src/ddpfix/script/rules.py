"""What can be wrong with a script's data. These findings are advice: they never raise under `strict`."""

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
REPEATED_SAMPLES = Rule(
    name="repeated-samples",
    what="A result of `gather` or `mean` includes samples that `shard` repeated to even out the ranks.",
    why="Once they are averaged or reshaped with other samples, they cannot be told apart, and count twice.",
    example="for x, y in loader:\n    total += loss_of(x, y) * len(y)\n    count += len(y)\n"
    "ddpfix.mean(total / count, weight=count)",
    remedy="Call `ddpfix.gather` inside the loop, on tensors with one row for each sample.",
    patched=False,
)

RULES = (DATASETS_DIFFER, REPEATED_SAMPLES)

_REPORTER = Reporter("the script")


def advise(finding: Finding) -> None:
    _REPORTER.advise(finding)
