"""`ddpfix verify --ddp` of a script, beside the script's own two runs of six steps, by turns."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ALLOWED_SECONDS = 2
SCRIPT = """
import sys, torch, ddpfix
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
if "bert-base" in sys.argv:
    from transformers import BertConfig, BertForSequenceClassification
    model = BertForSequenceClassification(BertConfig())
else:
    model = nn.Sequential(nn.Embedding(100, 32), nn.Flatten(), nn.Linear(32 * 16, 2))
model = ddpfix.prepare(model).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for words in ddpfix.shard(DataLoader(torch.randint(100, (24, 16)), 4), split_batches=True):
    scores = model(words.cuda())
    optimizer.zero_grad()
    ddpfix.gather(getattr(scores, "logits", scores)).square().mean().backward()
    optimizer.step()
"""


def seconds_of(*words):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "ddpfix", *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bert-base", action="store_true", help="in place of a tiny model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "train.py")
        file.write_text(SCRIPT)
        script = [str(file), "bert-base" if options.bert_base else "tiny"]
        rounds = [
            (
                seconds_of("simulate", "--gpus", "1", *script) + seconds_of("simulate", "--ddp", *script),
                seconds_of("verify", "--ddp", *script),
            )
            for _ in range(options.rounds)
        ]
    runs, verify = map(statistics.median, zip(*rounds, strict=True))
    is_met = verify <= runs + ALLOWED_SECONDS
    print(f"{script[1]} model: verify {verify:.1f} s, the two runs on simulated GPUs {runs:.1f} s")
    print(f"ratio {verify / runs:.2f}, at most {ALLOWED_SECONDS} s more: {'met' if is_met else 'MISSED'}")


if __name__ == "__main__":
    main()
