"""The findings about batch norm."""

from ..reporting import Rule

SMALL_BATCH_NORM = Rule(
    name="small-batch-norm",
    what="Batch norm sees only a few values for each channel on each rank.",
    why="Their mean and variance are mostly noise, so the model trains unlike it does on one device.",
    example="nn.BatchNorm1d(64)  # with two samples on each rank",
    remedy="model = ddpfix.prepare(model, sync_batch_norm=True)",
    patched=False,
)
UNSYNCED_BATCH_NORM = Rule(
    name="unsynced-batch-norm",
    what="`sync_batch_norm=True` cannot reach a batch norm layer.",
    why="That layer takes its statistics from a part of the batch, so the result is not one device's.",
    example="self.block = torch.jit.script(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))",
    remedy="Train the module without TorchScript, and script it afterwards.",
    patched=False,
)

RULES = (SMALL_BATCH_NORM, UNSYNCED_BATCH_NORM)
