"""torch_geometric's layers, in classifiers of whole graphs and with the ways that scripts pass a batch."""

from collections.abc import Callable

import torch
from torch import nn
from torch_geometric import data
from torch_geometric import nn as geometric
from torch_geometric.utils import to_dense_adj, to_dense_batch

from ..libraries.losses import Built, squared_error
from ..subject import Batch

_FEATURES = 4
_WIDTH = 8


def _graphs(batch: Batch) -> list[data.Data]:
    """An even batch has as many edges as nodes, so that a shape alone does not tell them apart."""
    graphs = []
    for nodes in batch.lengths(7).tolist():
        edges = torch.randint(nodes, (2, nodes + 2 * batch.is_ragged), generator=batch.generator)
        graphs.append(data.Data(torch.randn(nodes, _FEATURES, generator=batch.generator), edges))
    return graphs


def _joined(batch: Batch) -> data.Batch:
    return data.Batch.from_data_list(_graphs(batch)).to(batch.device)


class Classifier(nn.Module):
    """Takes a `Batch`, which is one graph that holds all the samples' nodes."""

    def __init__(self, family: type[nn.Module], pool: Callable[..., torch.Tensor], **options: object) -> None:
        super().__init__()
        self.layers, self.pool = family(_FEATURES, _WIDTH, num_layers=2, **options), pool
        self.head = nn.Linear(_WIDTH, 2)

    def forward(self, graphs: data.Batch) -> torch.Tensor:
        return self.head(self.pool(self.layers(graphs.x, graphs.edge_index), graphs.batch))


class ListClassifier(Classifier):
    """Takes a list of graphs, as `DataListLoader` gives it."""

    def forward(self, graphs: list[data.Data]) -> torch.Tensor:
        return super().forward(data.Batch.from_data_list(graphs).to(self.head.weight.device))


class DenseClassifier(nn.Module):
    """Takes padded nodes and adjacency matrices, and pools them with DiffPool."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.assign = geometric.DenseSAGEConv(_FEATURES, 2), geometric.DenseGCNConv(_FEATURES, 3)

    def forward(self, x: torch.Tensor, edges: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, ...]:
        clusters = self.assign(x, edges, mask)
        x, _, _, entropy = geometric.dense_diff_pool(self.embed(x, edges, mask), edges, clusters, mask)
        return x.mean(1), entropy


def _loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    return squared_error(model(_joined(batch)), batch)


def gcn() -> Built:
    return Classifier(geometric.GCN, geometric.global_mean_pool), _loss


def gat() -> Built:
    return Classifier(geometric.GAT, geometric.global_max_pool, heads=2), _loss


def graph_sage() -> Built:
    return Classifier(geometric.GraphSAGE, geometric.aggr.AttentionalAggregation(nn.Linear(_WIDTH, 1))), _loss


def gin() -> Built:
    return Classifier(geometric.GIN, geometric.global_add_pool, norm="batch_norm"), _loss


def gcn_on_tensors() -> Built:
    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        graphs = _joined(batch)
        return squared_error(
            geometric.global_mean_pool(model(graphs.x, graphs.edge_index), graphs.batch), batch
        )

    return geometric.GCN(_FEATURES, _WIDTH, num_layers=2), loss


def gcn_on_a_list() -> Built:
    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        return squared_error(model(_graphs(batch)), batch)

    return ListClassifier(geometric.GCN, geometric.global_mean_pool), loss


def diff_pool() -> Built:
    def loss(model: nn.Module, batch: Batch) -> torch.Tensor:
        graphs = data.Batch.from_data_list(_graphs(batch))
        x, mask = to_dense_batch(graphs.x, graphs.batch)
        inputs = x, to_dense_adj(graphs.edge_index, graphs.batch), mask
        output, entropy = model(*(each.to(batch.device) for each in inputs))
        return squared_error(output, batch) + entropy.mean()

    return DenseClassifier(), loss


BUILDERS = (gcn, gat, graph_sage, gin, gcn_on_tensors, gcn_on_a_list, diff_pool)
