"""The private parts of DataLoader that `ddpfix verify` records."""

from torch.utils.data._utils import fetch

# The property through which a loader reads its sampler, and takes its length.
INDEX_SAMPLER = "_index_sampler"
# Each has `dataset`, `collate_fn`, and `fetch(indices)`, which makes one batch.
FETCHERS = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
