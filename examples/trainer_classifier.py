"""Fine-tunes DistilBERT under Trainer on two GPUs, and compares its weights with those from one GPU.

Without ddpfix there is no error, only other weights. Trainer gives each GPU's loss the same weight however
many samples it had, and in transformers 5 it doubles this model's gradients.
"""

import copy
import tempfile

import torch
from corpus import SENTENCES, Vocabulary
from machine import use_gpus
from options import parse_options
from transformers import DistilBertConfig, DistilBertForSequenceClassification, Trainer, TrainingArguments

import ddpfix

BATCH_SIZE = 6  # over all GPUs
SAMPLES = 15  # so the last batch does not divide evenly


def build(folder):
    """Dropout is off, so that runs on different numbers of GPUs can be compared."""
    torch.manual_seed(0)
    quiet = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    if folder:
        return DistilBertForSequenceClassification.from_pretrained(folder, **quiet)
    sizes = {"vocab_size": len(Vocabulary().words), "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
    return DistilBertForSequenceClassification(DistilBertConfig(**sizes, **quiet))


def train(model, dataset, gpus):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=max(1, BATCH_SIZE // gpus),
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.01,
            max_grad_norm=0,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        arguments._n_gpu = gpus  # Trainer has no public way to use fewer GPUs than it sees
        Trainer(model, arguments, train_dataset=dataset).train()
    return model


def largest_difference(model, other):
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return max((one.cpu() - two.cpu()).abs().max().item() for one, two in pairs)


def main(options):
    sentences = SENTENCES[:SAMPLES]
    dataset = [
        {"input_ids": ids, "attention_mask": mask, "labels": int(sentence.endswith("?"))}
        for ids, mask, sentence in zip(
            *Vocabulary(options.pretrained).encode(sentences), sentences, strict=True
        )
    ]
    untrained = build(options.pretrained)
    reference = train(copy.deepcopy(untrained), dataset, gpus=1)

    model = copy.deepcopy(untrained)
    if not options.stock:
        model = ddpfix.prepare(model)
    train(model, dataset, gpus=min(2, torch.cuda.device_count()))

    if not options.stock:
        print(ddpfix.report(model))
    print(
        f"Largest difference in the trained weights: {largest_difference(model, reference):.1e} "
        f"(training moved them by up to {largest_difference(reference, untrained):.1e})"
    )
    return model


if __name__ == "__main__":
    options = parse_options(__doc__, bert=True, published="distilbert/distilbert-base-uncased")
    use_gpus(2)
    main(options)
