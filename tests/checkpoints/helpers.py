import tarfile

import pytest
import torch
from torch import nn

import ddpfix

needs_safe_pickles = pytest.mark.skipif(torch.__version__ < "2.6", reason="pickles are refused below 2.6")


class Net(nn.Module):
    def __init__(self, labels=3, words=10):
        super().__init__()
        self.embed = nn.Embedding(words, 4)
        self.norm = nn.LayerNorm(4)
        self.head = nn.Linear(4, labels)
        for parameter in self.parameters():
            nn.init.normal_(parameter)


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def save_pre_zip(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def save_safetensors(weights, path):
    pytest.importorskip("safetensors.torch").save_file(dict(weights), str(path))


def save_archive(content, path, member="./pytorch_model.bin"):
    inner = path.with_name("inner")
    save_pre_zip(content, inner)
    with tarfile.open(path, "w:gz") as archive:
        archive.add(inner, member)
    inner.unlink()


def assert_holds(model, weights):
    torch.testing.assert_close(dict(model.state_dict()), dict(weights), rtol=0, atol=0)


def assert_refused(model, path, cause, **options):
    """The error names the file and the cause, and the model is as it was."""
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=cause) as caught:
        ddpfix.load_checkpoint(model, path, **options)
    assert str(path) in str(caught.value)
    assert_holds(model, before)
