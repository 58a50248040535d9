"""Trainer scripts that people write. Each runs unchanged on one GPU, on two, and on two ranks.

The samples have uneven numbers of labels, and do not fill an epoch's last batch.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from torch import nn
from torch.nn import functional

import ddpfix
from ddpfix.simulator import count_work

from ..oracle import weights_of
from ..ranks import own_warnings
from .checks import Result
from .trainers import VOCABULARY, llama, logged_losses, stock_bert, stock_t5

BATCH_SIZE = 8  # over all GPUs


def rows(count):
    ids = torch.randint(2, VOCABULARY, (count, 8), generator=torch.Generator().manual_seed(1))
    return [(index, row, torch.arange(8) <= 1 + (index * 3) % 7) for index, row in enumerate(ids)]


def sentences(count):
    return [{"input_ids": row, "labels": int(row[0]) % 2} for _, row, _ in rows(count)]


def scored(count):
    return [{"input_ids": row, "labels": row[:2] / VOCABULARY} for _, row, _ in rows(count)]


def tagged(count):
    return [{"input_ids": row, "labels": (row % 2).where(kept, -100)} for _, row, kept in rows(count)]


def texts(count):
    return [{"input_ids": row, "labels": row.where(kept, -100)} for _, row, kept in rows(count)]


def questions(count):
    """An answer that lies beyond the text is ignored."""
    return [
        {"input_ids": row, "start_positions": int(row[0]) % 11, "end_positions": int(row[1]) % 10}
        for _, row, _ in rows(count)
    ]


def pairs(count):
    return [{**sample, "next_sentence_label": index % 2} for index, sample in enumerate(texts(count))]


def head(name):
    return lambda: stock_bert(getattr(transformers, f"BertFor{name}"))


def with_lora(model, task="SEQ_CLS"):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, init_lora_weights=False))


class OwnLoss(nn.Module):
    """A model of the script's own, whose forward takes `**kwargs`."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.loss = nn.Embedding(VOCABULARY, 2), loss

    def forward(self, input_ids, labels, **kwargs):
        logits = self.table(input_ids)
        return {"loss": self.loss(self, logits, labels, kwargs.get("num_items_in_batch")), "logits": logits}


def per_token(logits, labels, reduction="none"):
    return functional.cross_entropy(logits.transpose(1, 2), labels, reduction=reduction)


def masked_mean(model, logits, labels, count):
    penalty = model.table.weight.square().sum()
    return per_token(logits, labels).sum() / labels.ne(-100).sum() + 0.01 * penalty


def summed(model, logits, labels, count):
    return per_token(logits, labels, "sum")


def share_and_mean(model, logits, labels, count):
    return 2 * (per_token(logits, labels, "sum") / count) + logits.square().mean().sqrt()


def read_count(model, logits, labels, count):
    return per_token(logits, labels, "sum") / int(count)


def dice(model, logits, labels, count):
    guesses, targets = logits[..., 0].sigmoid(), labels.eq(1).float()
    return 1 - (2 * (guesses * targets).sum() + 1) / (guesses.sum() + targets.sum() + 1)


def bare_sum(model, logits, labels, count):
    return per_token(logits, labels).sum()


def gathered_sum(model, logits, labels, count):
    return ddpfix.gather(per_token(logits, labels)).sum()


def own(loss):
    return lambda: OwnLoss(loss)


def trainer_with(loss):
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert model.config.num_labels == 2  # before the wrapper's first call
            labels = inputs.pop("labels").to(model.device)
            outputs = model(**inputs)
            value = loss(self, outputs.logits, labels, num_items_in_batch)
            return (value, outputs) if return_outputs else value

    return Custom


@trainer_with
def class_weights(trainer, logits, labels, count):
    return functional.cross_entropy(logits, labels, weight=logits.new_tensor([1.0, 5.0]))


@trainer_with
def in_batch_negatives(trainer, logits, labels, count):
    logits = ddpfix.gather(logits)
    scores = logits @ logits.flip(1).T
    return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


@trainer_with
def scales_for_ranks(trainer, logits, labels, count):
    """It is right without ddpfix."""
    return per_token(logits, labels, "sum") / count * trainer.accelerator.num_processes


@trainer_with
def gathers_for_metrics(trainer, logits, labels, count):
    trainer.accelerator.gather(logits.detach())
    return functional.cross_entropy(logits, labels)


def share_of_tokens(outputs, labels, num_items_in_batch=None):
    return per_token(outputs.logits, labels, "sum") / num_items_in_batch


def plain_mean(outputs, labels, num_items_in_batch=None):
    return per_token(outputs.logits, labels, "mean")


def without_loss_kwargs():
    model = head("TokenClassification")()
    model.accepts_loss_kwargs = False
    return model


@dataclass
class Pipeline:
    build: Callable
    samples: Callable
    line: str = "model"  # what is given to ddpfix.prepare
    trainer: type = transformers.Trainer
    settings: dict = field(default_factory=dict)  # for TrainingArguments
    keywords: dict = field(default_factory=dict)  # for Trainer
    after_prepare: Callable = lambda model: model


_TAGGER = head("TokenClassification")
PIPELINES = {
    "classifier": Pipeline(stock_bert, sentences),
    "multi_label": Pipeline(stock_bert, scored),
    "tagger": Pipeline(_TAGGER, tagged),
    "tagger_without_loss_kwargs": Pipeline(without_loss_kwargs, tagged),
    "question_answering": Pipeline(head("QuestionAnswering"), questions),
    "masked_lm": Pipeline(head("MaskedLM"), texts),
    "pretraining": Pipeline(head("PreTraining"), pairs),
    "causal_lm": Pipeline(llama, texts),
    "local_counts": Pipeline(llama, texts, settings={"average_tokens_across_devices": False}),
    "seq2seq": Pipeline(stock_t5, texts),
    "lora_then_prepare": Pipeline(lambda: with_lora(stock_bert()), sentences),
    "prepare_then_lora": Pipeline(llama, texts, after_prepare=lambda model: with_lora(model, "CAUSAL_LM")),
    **{
        loss.__name__: Pipeline(own(loss), tagged)
        for loss in (masked_mean, summed, share_and_mean, read_count, dice, gathered_sum)
    },
    "class_weights": Pipeline(stock_bert, sentences, "trainer", class_weights),
    "class_weights_by_the_model": Pipeline(stock_bert, sentences, "model", class_weights),
    "in_batch_negatives": Pipeline(stock_bert, sentences, "trainer", in_batch_negatives),
    "scales_for_ranks": Pipeline(
        _TAGGER, tagged, "trainer", scales_for_ranks, keywords={"compute_loss_func": plain_mean}
    ),
    "share_of_tokens": Pipeline(_TAGGER, tagged, "trainer", keywords={"compute_loss_func": share_of_tokens}),
    "plain_mean": Pipeline(_TAGGER, tagged, "trainer", keywords={"compute_loss_func": plain_mean}),
    "label_smoothing": Pipeline(_TAGGER, tagged, "trainer", settings={"label_smoothing_factor": 0.1}),
    "smoothing_by_the_model": Pipeline(stock_bert, sentences, settings={"label_smoothing_factor": 0.1}),
    "model_init": Pipeline(_TAGGER, tagged, "trainer", keywords={"model": None, "model_init": _TAGGER}),
}


def arguments_for(folder, kind=transformers.TrainingArguments, **settings):
    devices = int(os.environ.get("WORLD_SIZE", max(torch.cuda.device_count(), 1)))
    defaults = {
        "per_device_train_batch_size": BATCH_SIZE // devices,
        "per_device_eval_batch_size": BATCH_SIZE // devices,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(output_dir=str(folder), **{**defaults, **settings})


def make_trainer(pipeline, count, folder, prepare, **settings):
    model = pipeline.build()
    model = prepare(model) if pipeline.line == "model" else model
    torch.manual_seed(0)
    trainer = pipeline.trainer(
        args=arguments_for(folder, **{**pipeline.settings, **settings}),
        train_dataset=pipeline.samples(count),
        eval_dataset=pipeline.samples(BATCH_SIZE),
        **{"model": pipeline.after_prepare(model), **pipeline.keywords},
    )
    return prepare(trainer) if pipeline.line == "trainer" else trainer


def trained(make, *, evaluates=True):
    """What came of training the Trainer that `make(folder)` returns."""
    with tempfile.TemporaryDirectory() as folder, own_warnings() as caught:
        trainer = make(folder)
        with count_work() as work:
            trainer.train()
        losses = logged_losses(trainer) + ([trainer.evaluate()["eval_loss"]] if evaluates else [])
    told = [str(each.message) for each in caught if str(each.message).startswith("ddpfix")]
    return Result(weights_of(trainer.model), devices=set(work), seen={"losses": losses, "warnings": told})


def run(pipeline, count, prepare=ddpfix.prepare, **settings):
    pipeline = PIPELINES[pipeline] if isinstance(pipeline, str) else pipeline
    return trained(lambda folder: make_trainer(pipeline, count, folder, prepare, **settings))


def stock(each):
    return each
