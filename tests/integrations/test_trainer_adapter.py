"""What `prepare` does to a Trainer and to the frameworks' wrappers, and what it says where it cannot."""

import dataclasses
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..oracle import assert_same_weights, differing_weights
from ..ranks import own_warnings
from .processes import in_one_process, on_ranks

transformers = pytest.importorskip("transformers", minversion="4.57")
accelerate = pytest.importorskip("accelerate")
pytest.importorskip("peft")

from . import pipelines  # noqa: E402
from .pipelines import PIPELINES, Pipeline, make_trainer, run, stock, trained  # noqa: E402
from .test_trainer_pipelines import STARTS, assert_as_on_one_gpu, on_one_gpu  # noqa: E402
from .trainers import stock_bert  # noqa: E402

SHARE = Pipeline(pipelines.own(pipelines.read_count), pipelines.tagged)
MEAN = Pipeline(pipelines.own(pipelines.masked_mean), pipelines.tagged)


def names(result):
    return [text.split()[1] for text in result.seen["warnings"]]


@pytest.mark.parametrize("start", STARTS)
def test_prepare_changes_only_that_trainer_and_restore_undoes_it(start, tmp_path):
    def check():
        trainer = make_trainer(PIPELINES["model_init"], 16, tmp_path, stock)
        arguments, methods = trainer.args.to_dict(), dict(vars(transformers.Trainer))
        assert ddpfix.prepare(trainer) is trainer is ddpfix.prepare(trainer)
        trainer.train()
        assert trainer.state.global_step == 2
        assert ddpfix.report(trainer) == ddpfix.report(trainer.model)
        assert ddpfix.report(trainer).engine.endswith("DataParallel")
        assert (trainer.args.to_dict(), dict(vars(transformers.Trainer))) == (arguments, methods)
        assert trainer.model_wrapped.config is trainer.model.config

        assert ddpfix.restore(trainer) is trainer
        assert [name for name in vars(trainer) if callable(methods.get(name))] == []
        assert type(trainer.model_wrapped) in (nn.DataParallel, DistributedDataParallel)
        trainer.train()
        with pytest.raises(ValueError, match="not prepared"):
            ddpfix.report(trainer)

        # A Trainer that is deleted takes its optimizer's state with it, and the model goes on.
        trainer = make_trainer(PIPELINES["classifier"], 16, tmp_path, ddpfix.prepare)
        trainer.train()
        model, reference = trainer.model, weakref.ref(trainer)
        del trainer
        gc.collect()
        assert reference() is None
        ddpfix.restore(model)

    start(check)


@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerates_wrapper_shows_the_model(order):
    def check():
        accelerator, model = accelerate.Accelerator(), stock_bert()
        if order == "before":
            wrapper = accelerator.prepare(ddpfix.prepare(model))
        else:
            wrapper = ddpfix.prepare(accelerator.prepare(model))
        for _ in range(2):  # ddpfix takes the wrapper over in its first call
            assert (wrapper.config, wrapper.device) == (model.config, model.device)
            assert wrapper.get_input_embeddings() is model.bert.embeddings.word_embeddings
            assert not hasattr(wrapper, "absent")
            wrapper(torch.ones(2, 3, dtype=torch.long, device=wrapper.device)).logits.sum().backward()
        assert accelerator.unwrap_model(wrapper) is model
        assert type(pickle.loads(pickle.dumps(wrapper))) is DistributedDataParallel
        ddpfix.restore(wrapper)
        assert type(wrapper) is DistributedDataParallel

    on_ranks(check)


def test_a_scripts_own_data_parallel_gets_one_warning_whose_remedy_works():
    wrapped = dataclasses.replace(
        MEAN,
        after_prepare=nn.DataParallel,
        settings={"remove_unused_columns": False, "label_names": ["labels"]},
    )
    with_func = dataclasses.replace(
        PIPELINES["share_of_tokens"], line="model", after_prepare=nn.DataParallel, settings=wrapped.settings
    )
    cases = [wrapped, with_func]

    def both():
        remedied = [run(dataclasses.replace(each, line="trainer"), 22) for each in cases]
        return [run(each, 16) for each in cases], remedied

    ((warned, remedied),) = in_one_process(both)
    (expected,) = on_one_gpu(
        lambda: [run(dataclasses.replace(each, after_prepare=stock), 22, stock) for each in cases]
    )
    for result in warned:
        assert sum("ddpfix.prepare(trainer)" in text for text in result.seen["warnings"]) == 1
    for result, reference in zip(remedied, expected, strict=True):
        assert_as_on_one_gpu([result], reference)


@pytest.mark.parametrize("start", [in_one_process, pytest.param(on_ranks, marks=pytest.mark.long)])
def test_skip_and_an_unknown_version_leave_trainer_as_it_is(start):
    def runs():
        plain = run(MEAN, 16, stock)
        skipped = run(MEAN, 16, lambda model: ddpfix.prepare(model, skip=["trainer-scales-loss"]))
        original = transformers.Trainer.get_batch_samples
        transformers.Trainer.get_batch_samples = lambda self, batches, *rest: original(self, batches, *rest)
        return plain, skipped, run(MEAN, 16), run(SHARE, 16, stock), run(SHARE, 16)

    for plain, skipped, unknown, *shares in start(runs):
        assert_same_weights(skipped.weights, plain.weights)
        assert_same_weights(unknown.weights, plain.weights)
        assert_same_weights(*(each.weights for each in shares))
        assert "trainer-scales-loss" not in names(skipped)
        assert names(unknown).count("unknown-trainer") == 1


def test_ranks_are_told_of_a_sum_and_of_repeats_that_stay():
    """The pipeline `gathered_sum` has the first remedy."""
    bare = Pipeline(pipelines.own(pipelines.bare_sum), pipelines.tagged)
    gathers = Pipeline(stock_bert, pipelines.sentences, "trainer", pipelines.gathers_for_metrics)

    def strictly(each):
        return ddpfix.prepare(each, strict=True)

    def runs(prepare):
        return [
            run(bare, 16, prepare),
            run(gathers, 22, prepare),
            run(gathers, 22, prepare, dataloader_drop_last=True),
            run("gathered_sum", 22, prepare),
        ]

    (expected,), by_rank = on_one_gpu(runs, stock), on_ranks(runs, strictly)
    summed, repeated, dropped, gathered = zip(*by_rank, strict=True)
    assert differing_weights(summed[0].weights, expected[0].weights)
    (text,) = summed[0].seen["warnings"]
    assert "trainer-rank-loss" in text and "return per_token(logits, labels).sum()" in text
    (text,) = repeated[1].seen["warnings"]
    assert "dataloader_drop_last=True" in text
    assert_as_on_one_gpu(dropped, expected[2])
    assert_as_on_one_gpu(gathered, expected[3])


def test_ranks_that_evaluate_before_they_train_are_told_to_prepare_the_trainer(tmp_path):
    def losses():
        with own_warnings() as caught:
            trainer = make_trainer(MEAN, 8, tmp_path, ddpfix.prepare)
            trainer.evaluate()
        assert any("ddpfix.prepare(trainer)" in str(each.message) for each in caught)
        batch = torch.utils.data.default_collate(trainer.eval_dataset)
        return ddpfix.prepare(trainer).evaluate()["eval_loss"], MEAN.build()(**batch)["loss"].item()

    if transformers.__version__ < "5":
        pytest.skip("it does not scale the evaluation's loss")
    for loss, expected in on_ranks(losses):
        assert loss == pytest.approx(expected)


@pytest.mark.long
@pytest.mark.parametrize("start", STARTS)
def test_a_stream_and_a_resumed_run(start, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, count):
            self.samples = pipelines.tagged(count)

        def __iter__(self):
            return iter(self.samples)

    def resumed(prepare, folder):
        settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
        make_trainer(PIPELINES["tagger"], 22, folder, prepare, **settings).train()

        def make(_):
            trainer = make_trainer(PIPELINES["tagger"], 22, folder, prepare, **settings)
            train = trainer.train
            trainer.train = lambda: train(resume_from_checkpoint=str(folder / "checkpoint-1"))
            return trainer

        return trained(make)

    def runs(prepare, folder):
        stream = dataclasses.replace(PIPELINES["tagger"], samples=Stream)
        return run(stream, 21, prepare, max_steps=3), resumed(prepare, folder)

    (expected,) = on_one_gpu(runs, stock, tmp_path / "one")
    for reference, *results in zip(expected, *start(runs, ddpfix.prepare, tmp_path / "two"), strict=True):
        assert_as_on_one_gpu(results, reference)


@pytest.mark.long
def test_compiled_models_on_ranks():
    loss = pipelines.own(lambda model, logits, labels, count: pipelines.per_token(logits, labels, "mean"))
    mean = Pipeline(loss, pipelines.tagged)

    def runs(prepare, **settings):
        return [run(each, 22, prepare, **settings) for each in (mean, SHARE)]

    (expected,) = on_one_gpu(runs, stock)
    by_rank = on_ranks(runs, ddpfix.prepare, torch_compile=True, torch_compile_backend="eager")
    for reference, *results in zip(expected, *by_rank, strict=True):
        assert_as_on_one_gpu(results, reference)
