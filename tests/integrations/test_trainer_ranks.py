"""Losses and Trainers on ranks that are easy to weight wrongly, or that must not wait for each other."""

import pytest
import torch
from torch.nn import functional

import ddpfix

from ..oracle import differing_weights
from .processes import on_ranks

transformers = pytest.importorskip("transformers", minversion="4.57")
pytest.importorskip("accelerate")
pytest.importorskip("peft")

from . import pipelines  # noqa: E402
from .pipelines import Pipeline, make_trainer, per_token, stock, tagged, trained  # noqa: E402
from .test_trainer_pipelines import assert_as_on_one_gpu, on_one_gpu  # noqa: E402


def case(loss, count=16, *, batch=8, evaluated=8, change=lambda trainer: None, **fields):
    """`batch` is the size over all ranks. `change` is given the Trainer after `prepare`."""
    pipeline = Pipeline(pipelines.own(loss), tagged, settings={"learning_rate": 2}, **fields)

    def run(prepare):
        def make(folder):
            size = batch // torch.cuda.device_count()
            sizes = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
            trainer = make_trainer(pipeline, count, folder, prepare, **sizes)
            trainer.eval_dataset = tagged(evaluated)
            change(trainer)
            return trainer

        return trained(make)

    return run


def mean(model, logits, labels, count):
    return per_token(logits, labels, "mean")


def share(model, logits, labels, count):
    return per_token(logits, labels, "sum") / count


def mean_of_samples(model, logits, labels, count):
    return (per_token(logits, labels).sum(1) / labels.ne(-100).sum(1)).mean()


def preference(model, logits, labels, count):
    margins = per_token(logits, labels).sum(-1) - per_token(-logits, labels).sum(-1)
    return -functional.logsigmoid(margins).mean()


def loop_of_means(model, logits, labels, count):
    return sum(map(functional.cross_entropy, logits, labels)) / len(labels) + logits.square().mean()


def loop_of_sums(model, logits, labels, count):
    rows = range(len(labels))
    total = sum(functional.cross_entropy(logits[row], labels[row], reduction="sum") for row in rows)
    return total / sum(labels[row].ne(-100).sum() for row in rows)


def late_term(model, logits, labels, count):
    is_late = model.table.weight.ne(torch.as_tensor(model.first_weights, device=logits.device)).any()
    return share(model, logits, labels, count) + (logits.square().mean() if is_late else 0)


def remember_weights(trainer):
    trainer.model.first_weights = trainer.model.table.weight.tolist()


def logs_the_count(model, logits, labels, count):
    assert int(count) > 0
    return per_token(logits, labels, "mean")


def read_count_and_mean(model, logits, labels, count):
    return share(model, logits, labels, int(count)) + logits.square().mean()


def touches_every_output(model, logits, labels, count):
    return per_token(logits, labels, "mean") + 0.0 * logits.sum()


def squeezed(model, logits, labels, count):
    return functional.binary_cross_entropy_with_logits(logits[:, :1, 0].squeeze(), labels[:, 0].float())


def branch(model, logits, labels, count):
    is_full = labels.ne(-100).all(1)
    return per_token(logits, labels, "mean") + (logits[is_full].square().mean() if is_full.any() else 0)


def masked_branch(model, logits, labels, count):
    errors, mask = logits.square().mean((1, 2)), labels.ne(-100).all(1)
    return per_token(logits, labels, "mean") + (errors * mask).sum() / mask.sum().clamp(min=1)


def twice_a_sum(model, logits, labels, count):
    return 2 * per_token(logits, labels, "sum")


def with_a_shared_tensor(samples):
    return {**transformers.default_data_collator(samples), "prompt": torch.zeros(3)}


def with_two_rows_each(samples):
    return transformers.default_data_collator(samples + samples)


def trainer_whose_step(loss):
    class OwnStep(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            value = loss(self, model, self._prepare_inputs(inputs), num_items_in_batch)
            self.accelerator.backward(value)
            return value.detach()

    return OwnStep


class SetsAnAttribute(transformers.Trainer):
    def compute_loss(self, model, inputs, **keywords):
        model.gain += 1
        return super().compute_loss(model, inputs, **keywords)


def assign_compute_loss(trainer):
    def compute_loss(model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    trainer.compute_loss = compute_loss


def predict_on_one_rank(trainer):
    class Preview(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                trainer.prediction_step(model, transformers.default_data_collator(tagged(3)), False)

    trainer.model_accepts_loss_kwargs = False  # or Trainer itself gathers a count
    trainer.add_callback(Preview())


POSITIONAL = trainer_whose_step(
    lambda self, model, inputs, count: self.compute_loss(model, inputs, False, count)
)
DIRECT = trainer_whose_step(lambda self, model, inputs, count: model(**inputs)["loss"])
METRICS = {"compute_metrics": lambda predictions: {}}

EXACT = {
    "one sample to a rank": case(mean_of_samples, 4, batch=2, evaluated=2),
    "a function of each sample's sums": case(preference, 4, batch=2, evaluated=2),
    "a loop of means": case(loop_of_means, 14),
    "a loop over one sample": case(loop_of_means, 4, batch=2, evaluated=2),
    "a loop of sums": case(loop_of_sums, 14),
    "a term that starts late": case(late_term, change=remember_weights),
    "a count that is only logged": case(logs_the_count),
    "a count that is read": case(read_count_and_mean, 14),
    "a sum times zero": case(touches_every_output),
    "one sample left": case(squeezed, 13),
    "one sample left of a share": case(share, 13),
    "a term that one rank lacks": case(masked_branch),
    "only repeats, beside another tensor": case(share, 12, keywords={"data_collator": with_a_shared_tensor}),
    "an evaluation with a rank of repeats": case(share, 8, evaluated=12),
    "an evaluation with metrics": case(share, 8, evaluated=13, keywords=METRICS),
    "a positional count": case(share, trainer=POSITIONAL),
    "an attribute that is set": case(
        lambda model, *rest: model.gain * mean(model, *rest),
        trainer=SetsAnAttribute,
        change=lambda trainer: setattr(trainer.model, "gain", 0),
    ),
    "an assigned compute_loss": case(mean, line="trainer", change=assign_compute_loss),
    "a prediction on one rank": case(mean, change=predict_on_one_rank),
}
# By a part of the warning. Each remedy is among the cases above, or in the adapter's tests.
WARNED = {
    "Compute every term on every rank": case(branch),
    "ddpfix.gather": case(twice_a_sum),
    "call that from training_step": case(mean, trainer=DIRECT),
    "dataloader_drop_last=True": case(mean, 14, keywords={"data_collator": with_two_rows_each}),
}


CASES = EXACT | WARNED
IN_CI = ["one sample to a rank", "a loop of means", "one sample left", "an evaluation with metrics"]
OTHERS = [name for name in CASES if name not in IN_CI]


def run_all(names, prepare):
    return {name: CASES[name](prepare) for name in names}


@pytest.mark.parametrize(
    "names", [pytest.param(IN_CI, id="sample"), pytest.param(OTHERS, id="others", marks=pytest.mark.long)]
)
def test_ranks_give_the_one_gpu_weights_or_one_warning(names):
    """The cases share their processes, and each that fails is named."""
    (expected,), failures = on_one_gpu(run_all, names, stock), []
    by_rank = on_ranks(run_all, names, ddpfix.prepare)
    for name, reference in expected.items():
        results = [each[name] for each in by_rank]
        try:
            if name in EXACT:
                assert_as_on_one_gpu(results, reference)
            else:
                assert differing_weights(results[1].weights, reference.weights)
                assert [name in " ".join(text.split()) for text in results[1].seen["warnings"]] == [True]
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)
