"""The oracle for the project's GraphSAGE: the same network in PyTorch Geometric."""

import torch

from benchmarks.geometric import SAGEConv


def _build_convolution(layer):
    convolution = SAGEConv(*layer.root.shape, aggr="sum")
    weights = {"lin_r.weight": layer.root.T, "lin_l.weight": layer.message.T, "lin_l.bias": layer.bias}
    convolution.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return convolution


class GeometricSage(torch.nn.Module):
    def __init__(self, sage):
        super().__init__()
        self.first = _build_convolution(sage.first)
        self.second = _build_convolution(sage.second)
        self.output = torch.nn.Linear(len(sage.readout), 1, bias=False)
        self.output.load_state_dict({"weight": torch.tensor(sage.readout[None])})

    def forward(self, features, mean, dropout=1.0):
        """`mean` is a sparse matrix whose rows sum to 1, so that SAGEConv's sum is the weighted mean."""
        hidden = self.first(features, mean).relu() * dropout
        return self.output(self.second(hidden, mean).relu())[:, 0]
