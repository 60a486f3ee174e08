import torch
from torch import nn


def make_trainer(inputs, labels):
    inputs, labels = torch.tensor(inputs), torch.tensor(labels).long()
    model = nn.Sequential(
        nn.Linear(784, 300), nn.ReLU(True), nn.Linear(300, 100), nn.ReLU(True), nn.Linear(100, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-4, fused=True)

    def train(batches):
        for rows in torch.from_numpy(batches):
            optimizer.zero_grad()
            logits = model(inputs.index_select(0, rows))
            loss = nn.functional.cross_entropy(logits, labels.index_select(0, rows))
            loss.backward()
            optimizer.step()
        return loss.item()

    return train
