"""A masked language model on a stream. The loss is a mean over masked tokens, and some ranks have none.

python masked_lm.py runs/lm
torchrun --nproc-per-node 3 masked_lm.py runs/lm    # the same output and files
"""

import argparse
import math
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import ddpfix

PAD, MASK, WORDS, LONGEST, IGNORED = 0, 1, 12, 10, -100


class Sentences(IterableDataset):
    """Runs of consecutive words, of any length, with some of them masked."""

    def __init__(self, count, seed):
        self.count, self.seed = count, seed

    def __iter__(self):
        choose = random.Random(self.seed)
        for _ in range(self.count):
            words = 2 + (choose.randrange(3) + torch.arange(choose.randint(4, LONGEST))) % (WORDS - 2)
            is_masked = torch.tensor([choose.random() < 0.15 for _ in words])
            yield words.masked_fill(is_masked, MASK), words.masked_fill(~is_masked, IGNORED)


def collate(sentences):
    words, labels = zip(*sentences, strict=True)
    return {"words": pad_sequence(words, True, PAD), "labels": pad_sequence(labels, True, IGNORED)}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, 16), nn.Embedding(LONGEST, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
        self.head = nn.Linear(16, WORDS)

    def forward(self, words):
        hidden = self.words(words) + self.positions.weight[: words.shape[1]]
        return self.head(self.layer(hidden, src_key_padding_mask=words == PAD))


def loss_of(model, batch, device):
    """The whole batch's mean over masked tokens. Scores for every word are too large to gather."""
    labels = batch["labels"].to(device)
    loss = F.cross_entropy(model(batch["words"].to(device)).transpose(1, 2), labels)
    return ddpfix.mean(loss, weight=(labels != IGNORED).sum())


def main(folder):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_loader = ddpfix.shard(DataLoader(Sentences(242, 0), 8, collate_fn=collate), split_batches=True)
    valid_loader = ddpfix.shard(DataLoader(Sentences(34, 1), 16, collate_fn=collate), split_batches=True)
    model = ddpfix.prepare(Encoder()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    for step, batch in enumerate(train_loader, 1):
        loss = loss_of(model.train(), batch, device)
        if loss.isnan():  # no token is masked in the whole batch. Every rank sees that, so all skip it.
            continue
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 10 == 0:
            with torch.no_grad():
                losses = torch.stack([loss_of(model.eval(), batch, device) for batch in valid_loader])
            if ddpfix.rank() == 0:
                print(f"step {step}: loss {loss:.4f}, perplexity {math.exp(losses.nanmean()):.4f}")

    folder.mkdir(parents=True, exist_ok=True)
    ddpfix.save(model.state_dict(), folder / "encoder.pt")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
