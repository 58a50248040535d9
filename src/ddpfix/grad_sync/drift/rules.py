"""The findings about ranks that have parted."""

from ...reporting import Rule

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
    remedy="Prepare the module that holds them too: criterion = ddpfix.prepare(criterion).",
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
    why="Each rank sees another batch, so the ranks would keep different weights for good.",
    example="if not self.ready: self.shift.data.copy_(-x.mean(0))",
    remedy="To initialise from the whole batch, as one device does, use ddpfix.gather(x) there.",
)

DRIFT_RULES = (
    WEIGHTS_DRIFT,
    LEARNED_BUFFER,
    STATE_DRIFT,
    UNEXCHANGED_PARAMETER,
    UNEXCHANGED_UPDATE,
    INITIALISED_IN_FORWARD,
)
