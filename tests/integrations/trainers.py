"""Tiny transformers models, and a Trainer that makes one optimizer step of all their samples."""

import os

import torch
import transformers

from .models import SAMPLES, STEPS, Healthy, optimizer_for

VOCABULARY = 32


def bert():
    return _with_a_plain_mean(stock_bert())


def stock_bert(kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.2,
    )
    return kind(config)


def llama():
    """Its forward takes `num_items_in_batch`, so Trainer scales its loss in another way."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        initializer_range=0.2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def t5():
    return _with_a_plain_mean(stock_t5())


def stock_t5():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return transformers.T5ForConditionalGeneration(config)


def _with_a_plain_mean(model):
    """Or Trainer adds up the means of the micro-batches, on one GPU too, and parts from a plain loop."""
    model.accepts_loss_kwargs = False
    return model


def samples_for(build):
    rows = torch.randint(2, VOCABULARY, (SAMPLES, 6), generator=torch.Generator().manual_seed(0))
    labels = {
        bert: rows[:, 0] % 2,
        llama: rows.index_fill(1, torch.tensor(0), -100),  # nothing predicts the first token
        t5: rows.flip(1)[:, :4].contiguous(),
    }[build]
    return [
        {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": label}
        for row, label in zip(rows, labels, strict=True)
    ]


def trainer_for(model, samples, folder, *, micro_steps=1, seq2seq=False, **settings):
    devices = int(os.environ.get("WORLD_SIZE", torch.cuda.device_count()))
    arguments = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    defaults = {
        "per_device_train_batch_size": SAMPLES // devices // micro_steps,
        "per_device_eval_batch_size": 3,  # the last batch is uneven
        "gradient_accumulation_steps": micro_steps,
        "num_train_epochs": STEPS,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    kind = transformers.Seq2SeqTrainer if seq2seq else transformers.Trainer
    has_hooks = isinstance(model, Healthy)
    return (_WithOwnLoss if has_hooks and type(model).loss_of is not Healthy.loss_of else kind)(
        model,
        arguments(str(folder), **{**defaults, **settings}),
        train_dataset=samples,
        eval_dataset=samples,
        optimizers=(None if "fsdp" in settings else optimizer_for(model), None),
        callbacks=[_BeforeStep()] if has_hooks else [],
    )


def logged_losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class _WithOwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return self.model.loss_of(model, self.model, inputs)


class _BeforeStep(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        model.before_step(model, state.global_step)
