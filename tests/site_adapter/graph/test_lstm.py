"""Compares the NumPy LSTM and its training with the same network in PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

from site_adapter.graph.lstm import EncoderDecoder, LstmEncoder, train_lstm


class TorchEncoderDecoder(nn.Module):
    def __init__(self, dimensions):
        super().__init__()
        self.encoder = nn.LSTM(dimensions, 32, batch_first=True)
        self.decoder = nn.LSTM(32, 32, batch_first=True)
        self.prediction_head = nn.Linear(32, dimensions)
        self.reconstruction_head = nn.Linear(32, dimensions)

    def forward(self, sequence):
        states, _ = self.encoder(sequence)
        decoded, _ = self.decoder(states[:, -1:].expand_as(states))
        loss = nn.functional.mse_loss(self.reconstruction_head(decoded), sequence)
        if sequence.shape[1] > 1:
            loss = loss + nn.functional.mse_loss(self.prediction_head(states[:, :-1]), sequence[:, 1:])
        return loss


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().ravel() for tensor in tensors]).numpy()


@pytest.mark.parametrize("window_count", [1, 2, 3, 5])
def test_loss_and_gradients_match_pytorch(window_count):
    torch.manual_seed(window_count)
    oracle = TorchEncoderDecoder(7)
    sequence = 3 * torch.randn(11, window_count, 7)
    loss = oracle(sequence)
    expected = flatten_tensors(torch.autograd.grad(loss, list(oracle.parameters()), materialize_grads=True))

    network = EncoderDecoder(7)
    network.parameters[:] = flatten_tensors(oracle.parameters())
    gradients = EncoderDecoder(7)
    network.backward(sequence.numpy().transpose(1, 2, 0), gradients)
    assert network.compute_loss(sequence.numpy().transpose(1, 2, 0)) == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(gradients.parameters, expected, rtol=1e-4, atol=1e-7)


def test_training_result_matches_pytorch():
    sequence = np.random.default_rng(0).normal(size=(100, 3, 4)) / 2
    data = torch.tensor(2 * sequence, dtype=torch.float32)
    torch.manual_seed(0)
    oracle = TorchEncoderDecoder(4)
    adam = torch.optim.Adam(oracle.parameters())
    for step in range(40):
        adam.param_groups[0]["lr"] = 0.02 * (1 - step / 40)
        adam.zero_grad()
        oracle(data[torch.randint(90, (90,))]).backward()
        adam.step()
    states = oracle.encoder(data)[0][:, -1].detach().numpy()

    lstm, loss, _ = train_lstm(sequence)
    assert loss == pytest.approx(oracle(data[90:]).item(), rel=1e-4)
    np.testing.assert_allclose(lstm.compute_last_state(sequence), states, atol=1e-3)
    np.testing.assert_allclose(lstm.centre, states[:90].mean(axis=0), atol=1e-3)


def test_forward_pass_matches_pytorch():
    torch.manual_seed(0)
    network, sequence = torch.nn.LSTM(5, 3, batch_first=True).double(), torch.randn(4, 3, 5).double()
    weights = [value.detach().numpy() for value in network.parameters()]
    lstm = LstmEncoder(weights[0], weights[1], weights[2] + weights[3], np.zeros(3))
    assert lstm.compute_last_state(sequence.numpy()) == pytest.approx(network(sequence)[1][0][0].detach().numpy())
