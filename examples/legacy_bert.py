"""pytorch-pretrained-bert in nn.DataParallel: "StopIteration in replica 0 on device 0".

Its forward asks for `next(self.parameters()).dtype`, and a replica lists no parameters. This script
shows the error, adds one line, and compares the trained weights with those of one GPU.
"""

import torch
from corpus import SENTENCES, Vocabulary, bert_settings
from machine import use_gpus
from options import parse_options
from pytorch_pretrained_bert import BertConfig, BertForMaskedLM
from torch import nn

import ddpfix

QUESTION = "the capital of france is [MASK]."


def build(pretrained=None):
    torch.manual_seed(0)
    model = BertForMaskedLM(BertConfig.from_dict(bert_settings(pretrained)))
    if pretrained:
        ddpfix.load_checkpoint(model, pretrained)
    return model.cuda()


def train(model, vocabulary):
    ids, mask, labels = (each.cuda() for each in vocabulary.encode_masked(SENTENCES, ignored=-1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for rows in torch.arange(len(ids)).split(4):
        optimizer.zero_grad()
        model(ids[rows], attention_mask=mask[rows], masked_lm_labels=labels[rows]).mean().backward()
        optimizer.step()
    return model


@torch.no_grad()
def predict(model, vocabulary):
    ids, mask = vocabulary.encode([QUESTION, *SENTENCES[1:8]])
    return model(ids.cuda(), attention_mask=mask.cuda())


def largest_difference(tensors, others):
    return max((one - other).abs().max().item() for one, other in zip(tensors, others, strict=True))


def main(options):
    vocabulary = Vocabulary(options.pretrained)
    if options.stock:
        return train(nn.DataParallel(build(options.pretrained)), vocabulary)

    print("\n1. Stock PyTorch: model = nn.DataParallel(model)\n")
    try:
        train(nn.DataParallel(build(options.pretrained)), vocabulary)
    except StopIteration as error:
        lines = [line for line in str(error).splitlines() if line.strip(" ^~")]
        print(f"StopIteration: {lines[0]}", *lines[-3:], sep="\n")

    print("\n2. In its place: model = ddpfix.prepare(model)\n", flush=True)
    model, alone = ddpfix.prepare(build(options.pretrained)), build(options.pretrained)
    logits, logits_alone = predict(model, vocabulary), predict(alone, vocabulary)
    train(model, vocabulary)
    print(f"\n{ddpfix.report(model)}")

    print("\n3. Against the same model on one GPU\n")
    if options.pretrained:
        probability, word = logits[0, 6].softmax(-1).max(-1)
        print(f'"{QUESTION}" -> "{vocabulary.words[word]}", with probability {probability:.3f}')
    print(f"Largest difference in the logits: {largest_difference(logits, logits_alone):.1e}")
    untrained = [parameter.detach().clone() for parameter in alone.parameters()]
    train(alone, vocabulary)
    print(
        f"Largest difference in the trained weights: "
        f"{largest_difference(model.parameters(), alone.parameters()):.1e} "
        f"(training moved them by up to {largest_difference(untrained, alone.parameters()):.1e})"
    )
    return model


if __name__ == "__main__":
    options = parse_options(__doc__, bert=True)
    use_gpus(2)
    main(options)
