"""transformers' Trainer, in one process with two GPUs and on two ranks."""

import json

import numpy as np
import pytest
import torch

import ddpfix

from ..oracle import assert_same_weights, differing_weights, weights_of
from . import models
from .checks import assert_names_the_fault, assert_trained_right, exchanges_of, matrix, observed
from .models import FOR_RANKS, FOR_REPLICAS, SAMPLES, STEPS, dataset, one_device_weights
from .processes import in_one_process, on_ranks

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from .trainers import bert, llama, logged_losses, samples_for, t5, trainer_for  # noqa: E402

STARTS = [in_one_process, on_ranks]


def train(build, samples, folder, *, prepared=True, resume=None, **settings):
    model = ddpfix.prepare(build()) if prepared else build()
    trainer = trainer_for(model, samples, folder, **settings)
    with observed(model, prepared=prepared) as result:
        trainer.train(resume_from_checkpoint=resume)
    result.seen = {"losses": logged_losses(trainer), "steps": trainer.state.global_step}
    return result


def right_weights(build, **settings):
    return one_device_weights(build(), samples_for(build), **settings)


@pytest.mark.parametrize(
    ("kind", "micro_steps"),
    matrix(FOR_REPLICAS, [1, 2], in_ci=[(models.Probe, 2), (models.SideLoss, 1), (models.Branch, 1)]),
)
def test_one_process_trains_to_the_one_device_weights(kind, micro_steps, tmp_path):
    results = in_one_process(train, kind, dataset(), tmp_path, micro_steps=micro_steps)
    assert_trained_right(results, one_device_weights(kind()))
    if kind not in FOR_RANKS or kind in (models.Healthy, models.Stray):
        assert_names_the_fault(results, kind)


@pytest.mark.parametrize(
    ("kind", "micro_steps"), matrix(FOR_RANKS, [1, 2], in_ci=[(models.Outside, 2), (models.Unfrozen, 1)])
)
def test_ranks_train_to_the_one_device_weights(kind, micro_steps, tmp_path):
    results = on_ranks(train, kind, dataset(), tmp_path, micro_steps=micro_steps)
    assert_trained_right(results, one_device_weights(kind()), steps=exchanges_of(kind, micro_steps))
    assert_names_the_fault(results, kind)


@pytest.mark.long
@pytest.mark.parametrize("kind", [models.Probe, models.Capture, models.Stray, models.SideLoss, models.Unused])
def test_stock_gets_the_fault_wrong_in_one_process(kind, tmp_path):
    def is_wrong():
        try:
            result = train(kind, dataset(), tmp_path, prepared=False)
        except (RuntimeError, StopIteration, AttributeError) as error:
            return "replica" in str(error) or "penalty" in str(error)
        return bool(differing_weights(result.weights, one_device_weights(kind())))

    assert in_one_process(is_wrong) == [True]


@pytest.mark.parametrize(
    ("start", "build", "micro_steps"),
    matrix(STARTS, [bert, llama, t5], [1, 2], in_ci=[(in_one_process, llama, 2), (on_ranks, bert, 2)]),
)
def test_batch_size_and_logged_loss_are_those_without_ddpfix(start, build, micro_steps, tmp_path):
    results = start(train, build, samples_for(build), tmp_path, micro_steps=micro_steps)
    stock = start(train, build, samples_for(build), tmp_path, micro_steps=micro_steps, prepared=False)[0]
    assert_trained_right(results, right_weights(build))
    assert results[0].seen["steps"] == stock.seen["steps"] == STEPS
    assert results[0].seen["losses"] == pytest.approx(stock.seen["losses"], abs=2e-4)
    assert not [finding for finding in results[0].report.findings if not finding.patched]


@pytest.mark.parametrize(
    ("start", "build", "reentrant"),
    matrix(
        STARTS, [bert, llama], [False, True], in_ci=[(in_one_process, bert, False), (on_ranks, bert, True)]
    ),
)
def test_gradient_checkpointing(start, build, reentrant, tmp_path):
    results = start(
        train,
        build,
        samples_for(build),
        tmp_path,
        micro_steps=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
        ddp_find_unused_parameters=True,
    )
    assert_trained_right(results, right_weights(build))


@pytest.mark.parametrize(
    ("start", "precision", "evaluates_first"),
    matrix(STARTS, ["bf16", "fp16"], [False, True], in_ci=[(in_one_process, "bf16", True)]),
)
def test_mixed_precision(start, precision, evaluates_first, tmp_path):
    def run():
        model = ddpfix.prepare(models.Stray())
        trainer = trainer_for(model, dataset(), tmp_path, **{precision: True})
        if evaluates_first:  # Accelerate then stores a bound forward on the model
            trainer.evaluate()
        with observed(model) as result:
            trainer.train()
        return result

    results, reference = start(run), one_device_weights(models.Stray())
    assert set().union(*(result.devices for result in results)) == {"cuda:0", "cuda:1"}
    for result in results:
        for name, weights in reference.items():
            np.testing.assert_allclose(result.weights[name], weights, atol=5e-3)
    if start is on_ranks:  # under its own DataParallel, Trainer does not always cast
        assert any(abs(results[0].weights[name] - reference[name]).max() > 1e-6 for name in reference)


@pytest.mark.parametrize(("start",), matrix(STARTS, in_ci=[(on_ranks,)]))
def test_evaluates_before_training_predicts_saves_and_resumes(start, tmp_path):
    samples = samples_for(bert)

    def first_run():
        model = ddpfix.prepare(bert())
        with_text = [{**sample, "text": "a column that forward does not take"} for sample in samples]
        trainer = trainer_for(
            model, with_text, tmp_path, eval_strategy="epoch", save_strategy="steps", save_steps=STEPS // 2
        )
        untrained = trainer.predict(with_text).predictions
        loss_before = trainer.evaluate()["eval_loss"]
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return untrained, loss_before, trainer.predict(with_text).predictions

    untrained, loss_before, trained = start(first_run)[0]
    batch = torch.utils.data.default_collate(samples)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "final")
    with torch.no_grad():
        np.testing.assert_allclose(untrained, bert()(**batch).logits, atol=1e-5)
        np.testing.assert_allclose(trained, saved(**batch).logits, atol=1e-5)
        # Trainer pads the last batch of each rank, and counts the padding in its loss.
        assert loss_before == pytest.approx(bert()(**batch).loss.item(), abs=0.05)
    assert_same_weights(weights_of(saved), right_weights(bert))
    config = json.loads((tmp_path / "final" / "config.json").read_text())
    assert config["architectures"] == ["BertForSequenceClassification"]

    resumed = start(train, bert, samples, tmp_path, resume=str(tmp_path / f"checkpoint-{STEPS // 2}"))
    assert_trained_right(resumed, right_weights(bert), steps=STEPS // 2)


@pytest.mark.parametrize("build", [bert, llama, t5])
def test_save_pretrained_writes_the_same_files(build, tmp_path):
    build().save_pretrained(tmp_path / "plain")
    ddpfix.prepare(build()).save_pretrained(tmp_path / "prepared")
    plain, prepared = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("plain", "prepared")
    )
    assert "model.safetensors" in plain
    assert prepared == plain


@pytest.mark.parametrize(("start",), matrix(STARTS, in_ci=[(in_one_process,)]))
def test_seq2seq_trainer_generates(start, tmp_path):
    samples = samples_for(t5)

    def run():
        model = ddpfix.prepare(t5())
        trainer = trainer_for(
            model, samples, tmp_path, seq2seq=True, predict_with_generate=True, generation_max_length=6
        )
        trainer.evaluate()
        with observed(model) as result:
            trainer.train()
        result.seen["tokens"] = trainer.predict(samples, num_beams=2, max_length=6).predictions
        return result

    results, alone = start(run), t5()
    assert_trained_right(results, one_device_weights(alone, samples))
    ids = torch.stack([sample["input_ids"] for sample in samples])
    expected = alone.eval().generate(input_ids=ids, num_beams=2, max_length=6)
    # Seq2SeqTrainer keeps the rows with which it fills the ranks' last batches.
    assert results[0].seen["tokens"][:SAMPLES, : expected.shape[1]].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("start", "build", "place", "checkpointing"),
    matrix(
        STARTS,
        [bert, llama],
        ["before", "after"],
        [False, True],
        in_ci=[(in_one_process, bert, "before", False), (on_ranks, llama, "after", True)],
    ),
)
def test_lora(start, build, place, checkpointing, tmp_path):
    peft = pytest.importorskip("peft")
    samples = samples_for(build)

    def with_lora(model):
        task = "SEQ_CLS" if build is bert else "CAUSAL_LM"
        return peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2))

    def run():
        model = (
            with_lora(ddpfix.prepare(build())) if place == "before" else ddpfix.prepare(with_lora(build()))
        )
        if checkpointing:  # a reentrant one passes no gradient through frozen inputs
            model.enable_input_require_grads()
        trainer = trainer_for(model, samples, tmp_path, micro_steps=2, gradient_checkpointing=checkpointing)
        with observed(model) as result:
            trainer.train()
        trainer.save_model(tmp_path)
        result.seen["logits"] = trainer.predict(samples).predictions
        return result

    results, alone = start(run), with_lora(build())
    assert_trained_right(results, one_device_weights(alone, samples))
    batch = torch.utils.data.default_collate(samples)
    with torch.no_grad():
        loaded = peft.PeftModel.from_pretrained(build(), tmp_path, torch_device="cpu")
        torch.testing.assert_close(loaded(**batch).logits, alone(**batch).logits, atol=1e-4, rtol=1e-3)
        np.testing.assert_allclose(results[0].seen["logits"], alone(**batch).logits, atol=1e-3)


@pytest.mark.parametrize(("start",), matrix(STARTS, in_ci=[]))
def test_the_line_after_the_trainer_is_made(start, tmp_path):
    def run():
        model = models.Stray()
        trainer = trainer_for(model, dataset(), tmp_path)
        model = ddpfix.prepare(model)
        with observed(model) as result:
            trainer.train()
        return result

    assert_trained_right(start(run), one_device_weights(models.Stray()))


def test_use_cpu_stays_on_the_cpu(tmp_path):
    (result,) = in_one_process(
        train, models.Healthy, dataset(), tmp_path, use_cpu=True, per_device_train_batch_size=SAMPLES
    )
    assert_same_weights(result.weights, one_device_weights(models.Healthy()))
    assert result.devices == {"cpu"}
