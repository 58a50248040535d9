"""Every finding that the DDP engine can make. A monitor's rule is in the monitor's own file."""

from ..reporting import Rule
from .drift.rules import DRIFT_RULES, LEARNED_BUFFER, WEIGHTS_DRIFT
from .early_copies import COPIED_BEFORE_BROADCAST
from .monitors import MONITORS
from .monitors.identical_noise import IDENTICAL_NOISE
from .replaced_models import UNPREPARED_MODEL
from .skipped_batches import SKIPPED_BATCHES

UNUSED_PARAMETER = Rule(
    name="unused-parameter",
    what="A parameter gets no gradient in some backward pass.",
    why='DDP waits for every gradient, then raises "Expected to have finished reduction", or hangs.',
    example="hidden = self.bert(ids).last_hidden_state  # the pooler's output is left out",
    remedy="Remove or freeze what is never used. For a branch, pass find_unused_parameters=True to DDP.",
)
USED_OUTSIDE_FORWARD = Rule(
    name="used-outside-forward",
    what="A parameter gets a gradient that does not come through the outputs of the last forward.",
    why="With find_unused_parameters=True, DDP takes it for unused, and its gradient then raises "
    '"Expected to mark a variable ready only once".',
    example="logits = model.classifier(model(x))",
    remedy="Move that use into forward and return its result, with one forward to each backward.",
)
REENTRANT_BACKWARD = Rule(
    name="reentrant-backward",
    what="A parameter gets its gradient in a nested backward pass: a reentrant checkpoint or a "
    "reversible layer.",
    why="DDP cannot see into it. If the layer runs twice, or with find_unused_parameters=True, it raises "
    '"Expected to mark a variable ready only once".',
    example="x = checkpoint(self.block, x, use_reentrant=True)",
    remedy="checkpoint(..., use_reentrant=False)",
)
FORWARD_BYPASSED = Rule(
    name="forward-bypassed",
    what="Backward runs with no new call of the model before it: the script called a child or a method "
    "directly, or ran backward twice after one forward.",
    why="DDP exchanges gradients once after each forward. These would stay on their rank, in silence.",
    example="loss = model.module.compute_loss(batch)",
    remedy="Compute everything that trains in model(...), add the losses, and call backward once.",
)
PARAMETERS_CHANGED = Rule(
    name="parameters-changed",
    what="Parameters were unfrozen, cast, replaced or added after training began.",
    why="DDP listens only to the parameters that it was built with. The others drift apart, in silence.",
    example="if epoch == 2: model.encoder.requires_grad_(True)",
    remedy="Build a new DistributedDataParallel after each such change.",
)
BUFFERS_OUT_OF_STEP = Rule(
    name="buffers-out-of-step",
    what="The ranks' buffers differ in shape or order, or one rank runs forward more often than another.",
    why="DDP broadcasts buffers in forward and pairs them by position: it hangs, fails or mixes them up.",
    example="if rank == 0: validate(model)",
    remedy="Pass broadcast_buffers=False to DDP.",
)
MODEL_ON_OTHER_GPU = Rule(
    name="model-on-other-gpu",
    what="A rank's model is on another rank's GPU.",
    why='The ranks would share one GPU, or fail with "Expected all tensors to be on the same device".',
    example='model.to("cuda:0")',
    remedy='torch.cuda.set_device(int(os.environ["LOCAL_RANK"])), then model.cuda()',
)
BATCH_ON_OTHER_GPU = Rule(
    name="batch-on-other-gpu",
    what="A rank's batch is on another rank's GPU.",
    why="Every rank fills that GPU's memory, and each step pays for two copies.",
    example='x, labels = x.to("cuda:0"), labels.to("cuda:0")',
    remedy='Send the batch and its labels to "cuda", with no index.',
    patched=False,
)
IDLE_GPUS = Rule(
    name="idle-gpus",
    what="The model and its inputs are on the CPU, or most calls use fewer GPUs than the process has.",
    why="Training is slower than it could be, because some or all GPUs do no work.",
    example="model = ddpfix.prepare(model)  # and no .cuda() anywhere",
    remedy='Send the batch and its labels to "cuda": the model follows. To stay, pass skip=("idle-gpus",).',
    patched=False,
)
LATE_BROADCAST = Rule(
    name="late-broadcast",
    what="Weights that differ between ranks were used before ddpfix could make them equal.",
    why="The gradients of that one step come from different weights.",
    example="(x @ model.weight).sum().backward()  # no module was called",
    remedy="Seed all ranks alike before you build the model, or call init_process_group before prepare.",
    patched=False,
)
UNSUPERVISED_DDP = Rule(
    name="unsupervised-ddp",
    what="Stock DDP exchanges the gradients, without ddpfix's repairs and checks.",
    why="Parameters used outside forward, reentrant checkpoints, children called directly, parameters that "
    "change later and drift between ranks are neither repaired nor reported.",
    example="ddpfix.prepare(model, static_graph=True)",
    remedy="Leave out the option that the warning names, such as static_graph or mixed_precision.",
    patched=False,
)
NO_HOST_GROUP = Rule(
    name="no-host-group",
    what="The ranks cannot reach each other over gloo.",
    why="ddpfix's small status messages then go through the GPUs, so each step waits for the GPU, and "
    "all-reduces no longer overlap with backward.",
    example="GLOO_SOCKET_IFNAME=eth9 torchrun ...",
    remedy="Set GLOO_SOCKET_IFNAME to a network interface that connects the machines.",
    patched=False,
)

_WATCHED = (
    *(monitor.rule for monitor in MONITORS),
    *DRIFT_RULES,
    SKIPPED_BATCHES,
    COPIED_BEFORE_BROADCAST,
    UNPREPARED_MODEL,
)
RULES = (
    UNUSED_PARAMETER,
    USED_OUTSIDE_FORWARD,
    REENTRANT_BACKWARD,
    FORWARD_BYPASSED,
    PARAMETERS_CHANGED,
    BUFFERS_OUT_OF_STEP,
    MODEL_ON_OTHER_GPU,
    BATCH_ON_OTHER_GPU,
    IDLE_GPUS,
    *_WATCHED,
    LATE_BROADCAST,
    UNSUPERVISED_DDP,
    NO_HOST_GROUP,
)

SUPERVISION = "supervised-reduction"
SAFEGUARDS = (SUPERVISION, IDLE_GPUS.name, *(rule.name for rule in _WATCHED))  # for `skip=`
# These warn under `strict` too, since a script that is right may get them.
ADVICE = frozenset(
    rule.name
    for rule in (*DRIFT_RULES, IDENTICAL_NOISE, SKIPPED_BATCHES, COPIED_BEFORE_BROADCAST)
    if rule not in (WEIGHTS_DRIFT, LEARNED_BUFFER)
)
