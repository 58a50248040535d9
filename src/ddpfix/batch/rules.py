"""The findings of DataParallel."""

from ..reporting import Rule

SPLIT_ARGUMENT = Rule(
    name="split-argument",
    what="An argument is a dataclass, a custom mapping or a list of samples, or has no batch dimension.",
    why="Stock DataParallel cuts every tensor in tuples, lists and dicts along dim 0, and nothing else.",
    example="model(Batch(ids, mask), languages=['en', 'de'], adjacency=adjacency)",
    remedy="Pass tensors whose dim 0 is the batch, and hold the rest in buffers.",
)
JOINED_RESULT = Rule(
    name="joined-result",
    what="Forward returns something that cannot simply be concatenated: an object, a number, outputs "
    "padded to each replica's longest sequence, or a mean over counts that differ between replicas.",
    why="Stock DataParallel concatenates tensors along dim 0, and returns one loss for each replica.",
    example="return F.cross_entropy(logits, labels)  # most labels are -100",
    remedy="Return tensors of one shape for each sample, and reduce the loss outside forward.",
)
RUNS_WHOLE = Rule(
    name="runs-whole",
    what="Splitting a call between GPUs would change its result, or the results cannot be joined.",
    why="Samples depend on each other, as in a contrastive loss or a graph, or forward writes shared state. "
    "A GPU that is too full for a replica, or the capture of a CUDA graph, also prevents a split.",
    example="similarities = queries @ keys.T",
    remedy="Launch with torchrun, where each rank runs its own batch whole.",
    patched=False,
)
UNCHECKED_SPLIT = Rule(
    name="unchecked-split",
    what="A call is split between GPUs, but ddpfix could not confirm, by also running it unsplit, that "
    "this gives the one-device result.",
    why="The whole batch does not fit on one GPU, random noise changes the result, or split= forces the "
    "split.",
    example="actions = torch.multinomial(probabilities, 1)",
    remedy='If the samples are independent, pass skip=("unchecked-split",). If not, pass strategy="none".',
    patched=False,
)
FOREIGN_SPLIT = Rule(
    name="foreign-split",
    what="An nn.DataParallel that the script or a framework built splits or joins in a way that changes "
    "the result.",
    why="It cuts every tensor along one dimension, and returns one loss for each replica.",
    example="loss = nn.DataParallel(model)(ids, labels=labels).loss.mean()",
    remedy="Leave nn.DataParallel out, so that ddpfix splits and joins, or launch with torchrun.",
    patched=False,
)
UNCOMPILED_REPLICAS = Rule(
    name="uncompiled-replicas",
    what="A compiled model is split between GPUs.",
    why="Compiled code is bound to the original's weights, so the replicas run uncompiled.",
    example="model = ddpfix.prepare(torch.compile(model))",
    remedy="Launch with torchrun: under DDP the model stays compiled.",
    patched=False,
)

RULES = (SPLIT_ARGUMENT, JOINED_RESULT, RUNS_WHOLE, UNCHECKED_SPLIT, FOREIGN_SPLIT, UNCOMPILED_REPLICAS)
TRIAL_SPLIT = "trial-split"
SAFEGUARDS = (TRIAL_SPLIT, UNCHECKED_SPLIT.name)
