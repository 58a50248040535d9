"""A punctuation tagger on pytorch-pretrained-bert, fine-tuned on four GPUs from an old checkpoint.

The checkpoint was saved from nn.DataParallel, so its keys start with "module.". Stock PyTorch loads it
only into another nn.DataParallel, where this BERT raises "StopIteration in replica 0 on device 0".
"""

import tempfile
from pathlib import Path

import torch
from corpus import SENTENCES, Vocabulary, bert_settings, words_of
from machine import use_gpus
from options import parse_options
from pytorch_pretrained_bert import BertConfig, BertModel
from torch import nn

import ddpfix

MARKS = ["", ",", ".", "?"]


class BertPunc(nn.Module):
    """Tags each word with the mark that follows it."""

    def __init__(self, pretrained):
        super().__init__()
        self.bert = BertModel(BertConfig.from_dict(bert_settings(pretrained)))
        self.tagger = nn.Linear(self.bert.config.hidden_size, len(MARKS))

    def forward(self, ids, mask):
        states, _ = self.bert(ids, attention_mask=mask, output_all_encoded_layers=False)
        return self.tagger(states)


def save_old_checkpoint(path, pretrained):
    """Stands for the file of an earlier run."""
    model = BertPunc(pretrained)
    if pretrained:
        ddpfix.load_checkpoint(model.bert, pretrained)
    torch.save({"epoch": 3, "state_dict": nn.DataParallel(model).state_dict()}, path)


def tagged_sentences(vocabulary):
    texts = [" ".join(word for word in words_of(sentence) if word not in MARKS) for sentence in SENTENCES]
    ids, mask = vocabulary.encode(texts)
    tags = torch.full_like(ids, -100)
    for row, sentence in enumerate(SENTENCES):
        for column, word in enumerate(sentence.split(), start=1):
            tags[row, column] = MARKS.index(word[-1]) if word[-1] in MARKS else 0
    return ids.cuda(), mask.cuda(), tags.cuda()


def main(options):
    torch.manual_seed(0)
    model = BertPunc(options.pretrained).cuda()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "punctuation.pth")
        save_old_checkpoint(checkpoint, options.pretrained)
        if options.stock:
            model = nn.DataParallel(model)
            model.load_state_dict(torch.load(checkpoint, weights_only=True)["state_dict"])
        else:
            model = ddpfix.prepare(model)
            loaded = ddpfix.load_checkpoint(model, checkpoint)
            print(f'Loaded {len(loaded.renamed)} tensors without their "module." prefix.')

    ids, mask, tags = tagged_sentences(Vocabulary(options.pretrained))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for epoch in range(4):
        for rows in torch.arange(len(ids)).split(8):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids[rows], mask[rows]).transpose(1, 2), tags[rows])
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}")
    if not options.stock:
        print(ddpfix.report(model))
    return model


if __name__ == "__main__":
    options = parse_options(__doc__, bert=True)
    use_gpus(4)
    main(options)
