"""Libraries that are built on Trainer and on Accelerate. `make test-long` installs them."""

import importlib.util

import pytest
import torch
from torch.nn import functional

import ddpfix

from ..oracle import assert_same_weights, weights_of
from .processes import in_one_process, on_ranks

transformers = pytest.importorskip("transformers", minversion="4.57")

from .pipelines import arguments_for, rows, stock, trained  # noqa: E402
from .test_trainer_pipelines import assert_as_on_one_gpu, on_one_gpu  # noqa: E402
from .trainers import VOCABULARY, llama, stock_bert  # noqa: E402

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
WORDS = ["[PAD]", "[UNK]", *(f"w{index}" for index in range(2, VOCABULARY))]


def needs(package):
    """Only the test's processes import it."""
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", eos_token="w2", model_max_length=32
    )


def texts(count):
    return [" ".join(WORDS[index] for index in row[kept]) for _, row, kept in rows(count)]


def dataset(**columns):
    import datasets
    import pyarrow

    # With a fingerprint, datasets does not hash the table, which fails with some versions of pyarrow.
    return datasets.Dataset(pyarrow.table(columns), fingerprint="samples")


@needs("trl")
def test_trl_sft_trainer():
    """It refuses several GPUs in one process."""

    def train(prepare):
        import trl

        def make(folder):
            arguments = arguments_for(folder, trl.SFTConfig, bf16=False, gradient_accumulation_steps=2)
            data = dataset(text=texts(22))
            return prepare(
                trl.SFTTrainer(llama(), arguments, train_dataset=data, processing_class=tokenizer())
            )

        return trained(make, evaluates=False)

    assert_as_on_one_gpu(on_ranks(train, ddpfix.prepare), on_one_gpu(train, stock)[0])


@needs("sentence_transformers")
def test_sentence_transformers_with_in_batch_negatives(tmp_path):
    stock_bert(transformers.BertModel).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)

    def train(prepare):
        import sentence_transformers as library

        def make(folder):
            model = library.SentenceTransformer(str(tmp_path))
            trainer = library.SentenceTransformerTrainer(
                model,
                arguments_for(folder, library.SentenceTransformerTrainingArguments),
                dataset(anchor=texts(44)[:22], positive=texts(44)[22:]),
                loss=library.sentence_transformer.losses.MultipleNegativesRankingLoss(model),
            )
            return prepare(trainer)

        return trained(make, evaluates=False)

    assert_as_on_one_gpu(in_one_process(train, ddpfix.prepare), on_one_gpu(train, stock)[0])


@needs("diffusers")
def test_a_diffusers_loop_under_accelerate():
    def train(prepare):
        import accelerate
        import diffusers

        torch.manual_seed(0)
        accelerator, scheduler = accelerate.Accelerator(), diffusers.DDPMScheduler(50)
        blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
        model = diffusers.UNet2DModel(
            8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks
        )
        data = torch.utils.data.TensorDataset(*torch.randn(2, 16, 3, 8, 8), torch.randint(50, (16,)))
        loader = torch.utils.data.DataLoader(data, 8 // accelerator.num_processes)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, loader = accelerator.prepare(prepare(model), optimizer, loader)
        for images, noise, times in loader:
            assert images.shape[-1] == model.config.sample_size
            noisy = scheduler.add_noise(images, noise, times).to(model.dtype)
            accelerator.backward(functional.mse_loss(model(noisy, times).sample, noise))
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)

    (expected,) = on_one_gpu(train, stock)
    for weights in on_ranks(train, ddpfix.prepare):
        assert_same_weights(weights, expected)
