"""Imports PyTorch Geometric, which is a peer in the benchmarks and an oracle in the tests.

Its release 2.8.1 calls `torch.jit.script` on import, which PyTorch 2.16 has removed. Nothing here uses TorchScript.
"""

from unittest.mock import patch

with patch("torch.jit.script", lambda definition: definition, create=True):
    from torch_geometric.explain import Explainer, GNNExplainer
    from torch_geometric.nn import GraphSAGE, SAGEConv

__all__ = ["Explainer", "GNNExplainer", "GraphSAGE", "SAGEConv"]
