"""Each private name of DataLoader still exists, and means what `ddpfix verify` expects."""

from torch.utils.data import DataLoader

from ddpfix.torch_private import loading


def test_a_loader_reads_and_measures_its_index_sampler_and_fetches_each_batch(monkeypatch):
    assert isinstance(getattr(DataLoader, loading.INDEX_SAMPLER), property)
    monkeypatch.setattr(DataLoader, loading.INDEX_SAMPLER, [[2, 0]])
    monkeypatch.setattr(
        loading.FETCHERS[0], "fetch", lambda self, indices: self.collate_fn([*indices, len(self.dataset)])
    )
    loader = DataLoader(range(9), 2, collate_fn=tuple)
    assert (len(loader), list(loader)) == (1, [(2, 0, 9)])
