"""The findings about ranks that have parted."""

from collections.abc import Mapping, Sequence

from ...reporting import Finding, Location, Rule
from ...reporting.wording import listed, ranks_phrase
from ..param_table import common_module
from .causes import DriftCause

_LEFT = "each rank keeps its own."
DIFFERENT_MODELS = "the weights were left as they are, so the ranks now train different models."

WEIGHTS_DRIFT = Rule(
    name="weights-drift",
    what="The ranks no longer hold the same weights.",
    why="Something other than the exchanged gradients changed the weights, and not alike on all ranks.",
    example="if loss < 10: optimizer.step()",
    remedy="Load checkpoints, edit weights and reset optimizers on all ranks alike.",
    patched=False,
)
LEARNED_BUFFER = Rule(
    name="learned-buffer",
    what="A buffer other than batch statistics is learned from each rank's own batch.",
    why="Every rank gets the first rank's copy, so the buffer never learns from the other ranks' data.",
    example="self.codebook.lerp_(batch_means, 0.01)",
    remedy="Average the update first: batch_means = ddpfix.mean(batch_means).",
    patched=False,
)
STATE_DRIFT = Rule(
    name="state-drift",
    what="Training depends on a plain attribute, or on a buffer that is not broadcast, that differs by rank.",
    why="Each rank then trains a different model.",
    example="self.codes = 0.9 * self.codes + 0.1 * batch_means",
    remedy="If it is learned, average the update: batch_means = ddpfix.mean(batch_means). If it is drawn at "
    "random, seed all ranks alike before you build the model.",
    patched=False,
)
UNEXCHANGED_PARAMETER = Rule(
    name="unexchanged-parameter",
    what="An optimizer trains weights that belong to no prepared model.",
    why="Nothing exchanges their gradients, so each rank learns its own.",
    example="optimizer = SGD([*model.parameters(), *criterion.parameters()])",
    remedy="Prepare the module that holds them too: criterion = ddpfix.prepare(criterion). For a lone tensor "
    "that starts equal on all ranks, put weight.grad = ddpfix.mean(weight.grad) before the step.",
    patched=False,
)
UNEXCHANGED_UPDATE = Rule(
    name="unexchanged-update",
    what="The weights are updated with no backward pass.",
    why="Only backward() exchanges gradients, so each rank learns from its own batch alone.",
    example="weight.grad, = torch.autograd.grad(loss, [weight])",
    remedy="In place of torch.autograd.grad, call loss.backward(inputs=parameters). Or average each gradient "
    "or update before you apply it: update = ddpfix.mean(update).",
    patched=False,
)
INITIALISED_IN_FORWARD = Rule(
    name="initialised-in-forward",
    what="A layer sets its weights from the first batch that it sees.",
    why="Each rank sees another batch, so none gets the weights that one device would.",
    example="if not self.ready: self.shift.data.copy_(-x.mean(0))",
    remedy="To initialise from the whole batch, as one device does, use ddpfix.gather(x) there.",
    patched=False,  # the ranks then agree, but not with one device
)

DRIFT_RULES = (
    WEIGHTS_DRIFT,
    LEARNED_BUFFER,
    STATE_DRIFT,
    UNEXCHANGED_PARAMETER,
    UNEXCHANGED_UPDATE,
    INITIALISED_IN_FORWARD,
)


def weights_finding(step: int, names: list[str], ranks: Sequence[int], cause: DriftCause) -> Finding:
    """`ranks`: the first, and those that disagree with it."""
    others = f", as do {len(names) - 1} more parameters" if len(names) > 1 else ""
    return WEIGHTS_DRIFT.finding(
        common_module(names[:1]),
        cause.line,
        problem=f"At step {step}, {names[0]} differs between rank {ranks[0]} and "
        f"{ranks_phrase(ranks[1:])}{others}. {cause.where}",
        action=DIFFERENT_MODELS,
        fix=cause.remedy,
        parameters=names,
    )


def buffers_finding(names: list[str]) -> Finding:
    return LEARNED_BUFFER.finding(
        common_module(names),
        problem=f"Each rank changes {listed(names)} in its own way. {LEARNED_BUFFER.why}",
        action="the first rank's copy replaces the others after each backward pass, as in stock DDP.",
        parameters=names,
    )


def state_finding(names: list[str]) -> Finding:
    problem = f"The ranks differ in {listed(names)}, on which the gradients depend. {STATE_DRIFT.why}"
    return STATE_DRIFT.finding(common_module(names), problem=problem, action=_LEFT, parameters=names)


def outside_finding(lines: Mapping[str, Location | None]) -> Finding:
    """`lines`: where each parameter's optimizer steps."""
    problem = f"The ranks differ in {listed(lines)}. {UNEXCHANGED_PARAMETER.why}"
    return UNEXCHANGED_PARAMETER.finding("", next(iter(lines.values())), problem=problem, action=_LEFT)
