"""From a network and its data to a scenario."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from tests.benchmarks.quality.scenario import Data, Scenario


def trained(
    network: nn.Module, data: Data, epochs: int, rate: float = 2e-3, smoothing: float = 0.0
) -> Scenario:
    x, y = data.inputs["train"], data.targets["train"]
    loss = nn.HuberLoss() if data.is_regression else nn.CrossEntropyLoss(label_smoothing=smoothing)
    batches = len(y) // 64
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    for _ in range(epochs):
        for rows in torch.randperm(len(y)).tensor_split(batches):
            optimizer.zero_grad()
            loss(network(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
    optimizer.zero_grad()
    return Scenario(network.eval(), data)


def probed(network: nn.Module, data: Data) -> Scenario:
    """Gives a frozen network a logistic regression as its head."""
    scenario = Scenario(network.eval(), data)
    features = scenario.outputs("train")
    # The penalty follows the features' scale, which differs a hundredfold between networks.
    probe = LogisticRegression(C=50 / float(features.var(0).sum()), max_iter=500)
    probe.fit(features.numpy(), data.targets["train"].numpy())
    network.head = nn.Linear(features.shape[1], data.outputs).eval()
    network.head.load_state_dict(
        {"weight": torch.from_numpy(probe.coef_), "bias": torch.from_numpy(probe.intercept_)}
    )
    return scenario
