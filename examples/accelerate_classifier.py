"""A BERT classifier under Accelerate: "Expected to have finished reduction in the prior iteration".

It pools the hidden states itself, so BERT's own pooler gets no gradient, and DDP waits for one.
"""

import torch
from accelerate import Accelerator
from corpus import SENTENCES, Vocabulary, bert_settings
from machine import say, use_gpus
from options import parse_options
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertModel

import ddpfix

BATCH_SIZE = 4  # over all GPUs


class QuestionClassifier(nn.Module):
    def __init__(self, pretrained):
        super().__init__()
        self.bert = BertModel(BertConfig(**bert_settings(pretrained)))
        if pretrained:
            ddpfix.load_checkpoint(self.bert, pretrained)
        self.out = nn.Linear(2 * self.bert.config.hidden_size, 2)

    def forward(self, ids, mask):
        states = self.bert(ids, attention_mask=mask).last_hidden_state
        return self.out(torch.cat([states.mean(1), states.amax(1)], dim=1))


def main(options):
    accelerator = Accelerator()
    torch.manual_seed(0)
    model = QuestionClassifier(options.pretrained)
    if not options.stock:
        model = ddpfix.prepare(model)

    is_question = torch.tensor([sentence.endswith("?") for sentence in SENTENCES]).long()
    dataset = TensorDataset(*Vocabulary(options.pretrained).encode(SENTENCES), is_question)
    loader = DataLoader(dataset, batch_size=BATCH_SIZE // accelerator.num_processes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for epoch in range(2):
        for ids, mask, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids, mask), labels)
            accelerator.backward(loss)
            optimizer.step()
        say(f"epoch {epoch}: loss {accelerator.reduce(loss.detach(), 'mean'):.4f}")
    if not options.stock:
        say(ddpfix.report(model))
    accelerator.end_training()
    return model


if __name__ == "__main__":
    options = parse_options(__doc__, bert=True)
    use_gpus(2, one_process_each=True)
    main(options)
