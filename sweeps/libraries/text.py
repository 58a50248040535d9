"""Sentence encoders, and language models from before transformers had its name."""

import tempfile

import torch
from torch import nn

from ..subject import Batch
from .losses import LENGTH, WORDS, Built


def _sentence_encoder() -> nn.Module:
    from sentence_transformers import SentenceTransformer, models
    from transformers import BertConfig, BertModel, BertTokenizer

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = BertConfig(vocab_size=WORDS, **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    with tempfile.TemporaryDirectory() as folder:
        BertModel(config).save_pretrained(folder)
        BertTokenizer().save_pretrained(folder)
        return SentenceTransformer(modules=[models.Transformer(folder), models.Pooling(16)], device="cpu")


def _sentences(batch: Batch) -> dict[str, torch.Tensor]:
    return {"input_ids": batch.integers(1, WORDS, LENGTH), "attention_mask": batch.mask(LENGTH).long()}


def sentence_transformer() -> Built:
    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        questions, answers = (model(_sentences(batch))["sentence_embedding"] for _ in range(2))
        return nn.functional.cross_entropy(
            questions @ answers.T, torch.arange(batch.rows, device=batch.device)
        )

    return _sentence_encoder(), loss


def _pairs(model: nn.Module, batch: Batch) -> torch.Tensor:
    return model([_sentences(batch), _sentences(batch)], batch.floats())


def sentence_similarity_loss() -> Built:
    from sentence_transformers import losses

    return losses.CosineSimilarityLoss(_sentence_encoder()), _pairs


def sentence_ranking_loss() -> Built:
    from sentence_transformers import losses

    return losses.MultipleNegativesRankingLoss(_sentence_encoder()), _pairs


def _own_loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return model(batch.integers(1, WORDS, LENGTH), labels=batch.integers(1, WORDS, LENGTH))[0]


def pytorch_transformers_gpt2() -> Built:
    from pytorch_transformers import GPT2Config, GPT2LMHeadModel

    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(WORDS, 16, 16, n_embd=16, n_layer=2, n_head=2, **dropouts)), _own_loss


def pytorch_transformers_xlnet() -> Built:
    from pytorch_transformers import XLNetConfig, XLNetLMHeadModel

    config = XLNetConfig(WORDS, d_model=16, n_layer=2, n_head=2, d_inner=16, dropout=0.0, mem_len=4)
    return XLNetLMHeadModel(config), _own_loss


BUILDERS = (
    sentence_transformer,
    sentence_similarity_loss,
    sentence_ranking_loss,
    pytorch_transformers_gpt2,
    pytorch_transformers_xlnet,
)
