"""`ddpfix verify SCRIPT` on real processes. Each run starts interpreters, so CI has only a sample."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from ...cli.conftest import command  # noqa: F401
from ...cli.running import COMMAND, assert_one_message, needs_simulator, write
from ...examples.scripts import EXAMPLES, path_of

pytestmark = needs_simulator
long = pytest.mark.long
TRAIN = str(Path(__file__).with_name("train.py"))
LOOP = """
import os, sys, time, torch, ddpfix
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
def train(model, batches, loss_of=lambda scores: scores.square().mean()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches:
        optimizer.zero_grad()
        loss_of(model(x.cuda())).backward()
        optimizer.step()
"""


@pytest.fixture
def verify(command):  # noqa: F811
    def run(*words):
        status, out, err = command("verify", "--format", "json", *map(str, words))
        verdict = json.loads(out)
        print(out, err)
        assert status == {"same": 0, "inconclusive": 2}.get(verdict["outcome"], 1)
        return verdict

    run.command = command
    return run


def script(text, name="train.py"):
    return write(Path(name), LOOP + text)


def test_the_text_names_the_step_the_parameter_the_cause_and_the_line(verify):
    status, out, err = verify.command("verify", "--ddp", "--steps", "2", TRAIN, "batch-norm")
    assert status == 1
    assert out.startswith(f"different: {TRAIN} on 2 ")
    for text in ("At step 1, the gradient of first.weight", "differ at `norm`", "sync_batch_norm=True"):
        assert text in out
    assert "own output" not in out + err


def test_a_batch_size_for_each_device_is_compared_at_the_same_total(verify):
    verdict = verify("--ddp", TRAIN, "per-device")
    assert (verdict["outcome"], verdict["steps"]) == ("same", 6)
    assert "the same total batch: 16, not 8" in verdict["notes"][0]


@long
@pytest.mark.parametrize(
    ("cause", "launch", "evidence", "remedy"),
    [
        ("scaled-loss", ["--ddp"], "0.5 times", "ddpfix.gather"),
        ("loss-across-samples", ["--ddp", "--gpus", 3], "outputs agree", "ddpfix.gather"),
        ("batch-norm", ["--ddp"], "`norm`", "sync_batch_norm=True"),
        ("batch-norm", [], "`norm`", "sync_batch_norm=True"),
        ("same-samples", ["--ddp"], "same samples", "ddpfix.shard"),
        ("ranks-differ", ["--ddp"], "weights-drift", "ddpfix.prepare"),
        ("shared-file", ["--ddp"], "last.pt", "ddpfix.save"),
        ("learning-rate", ["--ddp"], "0.02, and 0.01 on one GPU", "one rate"),
        ("error", [], "next(self.parameters())", "ddpfix.prepare"),
        ("hang", ["--ddp"], "torch.distributed.all_reduce", "only some ranks"),
    ],
)
def test_each_cause_is_named_and_its_remedy_gives_the_same(verify, cause, launch, evidence, remedy):
    verdict = verify(*launch, TRAIN, cause)
    assert verdict["cause"] == cause
    assert evidence in verdict["detail"] + verdict["explanation"] + verdict["traceback"]
    assert remedy in verdict["remedy"]
    assert [each["name"] for each in verdict["findings"]] == ["dtype-probe"] or cause != "error"
    assert verify(*launch, TRAIN, cause, "fixed")["outcome"] == "same"


@long
def test_other_samples_are_not_blamed_on_the_model(verify):
    verdict = verify("--ddp", TRAIN, "different-samples")
    assert (verdict["outcome"], verdict["cause"]) == ("inconclusive", "different-samples")
    assert verify("--ddp", TRAIN, "outputs-differ")["cause"] == "outputs-differ"


@long
def test_stock_ddp_that_needs_torchruns_variables_and_a_module(verify):
    text = """
torch.distributed.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
data = torch.randn(64, 4)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2).cuda())
assert sys.argv[1:] == ["--steps", "--", "x"]
train(model, DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1))
"""
    script(text, "package/main.py")
    assert verify("--ddp", "-m", "package.main", "--steps", "--", "x")["outcome"] == "same"


@long
def test_a_stream_with_a_batch_size_for_each_rank(verify):
    text = """
class Stream(IterableDataset):
    def __iter__(self):
        return (torch.randn(4) for _ in range(100))
train(ddpfix.prepare(nn.Linear(4, 2).cuda()), ddpfix.shard(DataLoader(Stream(), 3)))
"""
    verdict = verify("--ddp", script(text))
    assert (verdict["outcome"], "6, not 3" in verdict["notes"][0]) == ("same", True)


STOCK_DDP = """
torch.distributed.init_process_group("nccl")
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
torch.cuda.set_device(rank)
data, net = torch.randn(96, 12), nn.Linear(12, 12).cuda()
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def loader(**options):
    return DataLoader(data, 4, sampler=DistributedSampler(data), **options)
def step(loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
STOCK_LOOPS = {
    "a frozen teacher comes first": """
teacher = nn.Linear(12, 12).cuda()
for x in loader():
    with torch.no_grad():
        target = teacher(x.cuda())
    step((model(x.cuda()) - target).square().mean())
""",
    "one GPU accumulates more": """
for number, x in enumerate(loader(), 1):
    (model(x.cuda()).square().mean() * ranks / 4).backward()
    if not number % (4 // ranks):
        optimizer.step()
        optimizer.zero_grad()
""",
    "each rank slices the batch": """
for x in DataLoader(data, 8):
    step(model(x.chunk(ranks)[rank].cuda()).square().mean())
""",
    "GradScaler overflows on a rank first": """
scaler = torch.amp.GradScaler(init_scale=2.0**24)
for x in loader():
    with torch.autocast("cuda"):
        loss = model(x.cuda()).square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
""",
    "masks in the loop": """
for x in loader():
    mask = torch.rand(x.shape) < 0.3
    step(model((x * ~mask).cuda())[mask.cuda()].square().mean())
""",
    "masks in collate_fn": """
def collate(rows):
    return torch.stack(rows), torch.bernoulli(torch.full((len(rows), 12), 0.3)).bool()
for x, mask in loader(collate_fn=collate, num_workers=1):
    step(model((x * ~mask).cuda())[mask.cuda()].square().mean())
""",
}


@long
@pytest.mark.parametrize("loop", STOCK_LOOPS)
def test_stock_ddp_is_blamed_only_for_the_uneven_counts_of_random_masks(verify, loop):
    verdict = verify("--ddp", script(STOCK_DDP + STOCK_LOOPS[loop]))
    assert verdict["cause"] == ("loss-across-samples" if "masks" in loop else None)


@long
def test_ranks_that_mask_the_same_batch_differently_still_saw_the_same_samples(verify):
    text = """
for x in DataLoader(data, 8):
    step(model((x * (torch.rand(x.shape) < 0.7)).cuda()).square().mean())
"""
    assert verify("--ddp", script(STOCK_DDP + text))["cause"] == "same-samples"


@long
def test_a_rank_that_leaves_its_loop_is_named_as_the_cause(verify):
    text = """
for x in list(loader())[: 2 if rank else None]:
    step(model(x.cuda()).mean())
"""
    verdict = verify("--ddp", script(STOCK_DDP + text))
    assert (verdict["step"], "left its loop" in verdict["explanation"]) == (3, True)


@long
@pytest.mark.parametrize("is_synchronised", [False, True])
def test_batch_norm_on_the_noise_of_a_generator(verify, is_synchronised):
    text = f"""
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).cuda()
model = ddpfix.prepare(model, sync_batch_norm={is_synchronised})
train(model, (torch.randn_like(x) for x in ddpfix.shard(DataLoader(torch.ones(99, 4), 8))))
"""
    assert verify("--ddp", script(text))["cause"] == (None if is_synchronised else "batch-norm")


@long
def test_lightning_with_a_step_that_changes_its_batch(verify):
    pytest.importorskip("lightning")
    text = """
import lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
    def training_step(self, x):
        return self.body(2 * x - 1).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
lightning.Trainer(max_epochs=1, accelerator="gpu").fit(Net(), DataLoader(torch.randn(64, 4), 4))
"""
    assert verify(script(text))["cause"] == "batch-norm"


@long
@pytest.mark.parametrize(
    ("text", "cause", "words"),
    [
        ("nn.Linear(2, 2)(torch.ones(3))", "fails-on-one-gpu", "fails on one GPU too: RuntimeError"),
        ("nn.Linear(2, 2)(torch.ones(2))", "no-optimizer-step", "without stepping an optimizer"),
        ("train(nn.Linear(2, 2).cuda(), torch.ones(9, 2))", "same-devices", "ran on cuda:0 alone"),
        (
            "torch.seed()\ntrain(nn.DataParallel(nn.Linear(2, 2).cuda()), torch.ones(9, 4, 2))",
            "different-start",
            "weight",
        ),
    ],
)
def test_what_cannot_be_told_says_why(verify, text, cause, words):
    verdict = verify(script(text))
    assert (verdict["outcome"], verdict["cause"]) == ("inconclusive", cause)
    assert words in verdict["detail"]


@long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_after_a_signal(verify, number):
    text = """
try:
    open(f"{os.getpid()}.pid", "w").close()
    time.sleep(100)
except KeyboardInterrupt:
    open(f"{os.getpid()}.interrupted", "w").close()
"""
    words = [*COMMAND, "verify", "--ddp", str(script(text))]
    # A shell has its background jobs ignore SIGINT.
    with subprocess.Popen(words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_until(lambda: len(list(Path().glob("*.pid"))) == 2)
        process.send_signal(number)
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert len(list(Path().glob("*.interrupted"))) == 2 * (number == signal.SIGINT)
    wait_until(lambda: not any(is_running(int(file.stem)) for file in Path().glob("*.pid")))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@long
@pytest.mark.parametrize("name", ["classifier", "contrastive", "diffusion", "masked_lm"])
def test_the_whole_scripts_get_same(verify, name):
    verdict = verify("--ddp", EXAMPLES / "whole_scripts" / f"{name}.py", "runs/first")
    assert (verdict["outcome"], verdict["steps"]) == ("same", 6)
    assert os.path.exists("runs/first/last.pt") or name != "classifier"


@long
@pytest.mark.parametrize("name", ["trainer_classifier", "trainer_masked_lm"])
def test_the_trainer_examples_get_same(verify, name):
    assert verify(path_of(name))["outcome"] == "same"


@long
def test_the_classifier_that_trainer_doubles_is_not_approved(verify):
    verdict = verify(path_of("trainer_classifier"), "--stock")
    assert (verdict["outcome"], verdict["remedy"]) == ("different", "trainer = ddpfix.prepare(trainer)")


@long
@pytest.mark.parametrize(
    ("name", "launch"),
    [
        ("accelerate_classifier", ["--ddp"]),
        ("everything_on_gpu_0", ["--ddp"]),
        ("legacy_bert", []),
        ("parameter_outside_forward", ["--ddp"]),
        ("punctuation_tagger", ["--gpus", 4]),
        ("trainer_masked_lm", []),
    ],
)
def test_the_founding_reports_do_not_get_same(verify, name, launch):
    assert verify(*launch, path_of(name), "--stock")["cause"] in ("error", "fails-on-one-gpu")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name the script"),
        (["-m"], "name the module"),
        (["missing.py"], "there is no file missing.py"),
        (["--gpus", "1", TRAIN], "2 or more"),
    ],
)
def test_bad_arguments(verify, words, cause):
    assert_one_message(*verify.command("verify", *words), cause)
