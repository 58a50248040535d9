"""A masked language model in nn.DataParallel, then in Trainer: tensors on "cuda:0 and cuda:1".

Its forward takes the embedding table from a global, so every replica uses the one on the first GPU.
"""

import tempfile

import torch
from corpus import SENTENCES, Vocabulary, bert_settings
from machine import use_gpus
from options import parse_options
from torch import nn
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments

import ddpfix

BATCH_SIZE = 8  # over all GPUs


class ScaledEmbeddings(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, input_ids, attention_mask, labels):
        embedded = bert.get_input_embeddings()(input_ids)
        return self.inner(inputs_embeds=self.scale * embedded, attention_mask=attention_mask, labels=labels)


def main(options):
    global bert
    torch.manual_seed(0)
    bert = BertForMaskedLM(BertConfig(**bert_settings(options.pretrained)))
    if options.pretrained:
        ddpfix.load_checkpoint(bert, options.pretrained)
    model = ScaledEmbeddings(bert)
    if not options.stock:
        model = ddpfix.prepare(model)
    model = nn.DataParallel(model).cuda()

    columns = Vocabulary(options.pretrained).encode_masked(SENTENCES, ignored=-100)
    dataset = [
        {"input_ids": ids, "attention_mask": mask, "labels": labels}
        for ids, mask, labels in zip(*columns, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=max(1, BATCH_SIZE // torch.cuda.device_count()),
            num_train_epochs=2,
            optim="sgd",
            learning_rate=0.01,
            logging_strategy="epoch",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,  # nn.DataParallel hides the signature of forward
        )
        Trainer(model, arguments, train_dataset=dataset).train()
    if not options.stock:
        print(ddpfix.report(model))
    return model


if __name__ == "__main__":
    options = parse_options(__doc__, bert=True)
    use_gpus(2)
    main(options)
