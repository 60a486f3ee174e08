"""Two small projects, and commits that each make one of them worse in another way."""

FILES = {
    "data.py": """\
import torch


def augment(image):
    image = image + 0.1 * torch.randn_like(image)
    return image.flip(-1)


def collate(rows):
    images, labels = zip(*rows)
    return torch.stack(images), torch.tensor(labels)


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.images = torch.randn(1600, 3, 16, 16)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return augment(self.images[index]), index % 10
""",
    "model.py": """\
import torch
from torch import nn


def activate(hidden):
    return hidden.relu()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 16, 3, padding=1)
        self.hidden, self.head = nn.Linear(4096, 64), nn.Linear(64, 10)

    def forward(self, images):
        features = activate(self.convolution(images))
        return self.head(self.hidden(features.flatten(1)).relu())


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits, labels)
""",
    "train.py": """\
import io
import torch
from data import Images, collate
from model import Network, loss_of

model, history = Network(), []
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
loader = torch.utils.data.DataLoader(Images(), 32, shuffle=True, collate_fn=collate)


def update():
    optimizer.step()
    optimizer.zero_grad()


def accuracy(logits, images, labels):
    return (logits.argmax(1) == labels).float().mean()


def log(step):
    return step


def save(step):
    return step


def remember(loss, images):
    history[:] = [loss.item()]


step = 0
while True:
    for images, labels in loader:
        logits = model(images)
        loss = loss_of(logits, labels)
        loss.backward()
        update()
        accuracy(logits, images, labels)
        remember(loss, images)
        log(step)
        save(step)
        step += 1
""",
}
# Every commit also has these, which shift the lines and touch other functions.
HARMLESS = [
    ("data.py", "import torch\n", '"""The data."""\n\nimport torch\n\nCLASSES = 10\n'),
    ("data.py", "index % 10", "index % CLASSES"),
    ("model.py", "features", "maps"),
    ("train.py", "import io\n", '"""Trains the network."""\n\nimport io\n'),
    ("train.py", "loss.backward()", "loss.backward()  # the gradients"),
]
# By name: the function to blame, and the edit.
REGRESSIONS = {
    "a slower transform": (
        "augment",
        (
            "data.py",
            "    return image.flip(-1)",
            "    image.flatten().sort()\n    return image.flip(-1)",
        ),
    ),
    "a slower collate function": (
        "collate",
        ("data.py", "torch.stack(images)", "torch.tensor([image.tolist() for image in images])"),
    ),
    "an extra forward pass": (
        "accuracy",
        ("train.py", "(logits.argmax(1)", "(model(images).argmax(1)"),
    ),
    "a slower activation": (
        "activate",
        (
            "model.py",
            "return hidden.relu()",
            "return hidden.relu() + 0 * hidden.detach().sort(1)[0]",
        ),
    ),
    "a loss in a Python loop": (
        "loss_of",
        (
            "model.py",
            "nn.functional.cross_entropy(logits, labels)",
            "sum(map(nn.functional.cross_entropy, logits, labels)) / len(labels)",
        ),
    ),
    "a slower optimiser setting": ("update", ("train.py", "fused=True", "amsgrad=True")),
    "periodic logging": (
        "log",
        (
            "train.py",
            "def log(step):\n",
            "def log(step):\n    if step % 20 == 0:\n"
            "        model.hidden.weight.detach().flatten().sort()\n",
        ),
    ),
    "a checkpoint": (
        "save",
        (
            "train.py",
            "def save(step):\n",
            "def save(step):\n    if step % 200 == 0:\n"
            "        torch.save(model.hidden.weight.repeat(8, 1).tolist(), io.BytesIO())\n",
        ),
    ),
    "a leak": (
        "remember",
        ("train.py", "history[:] = [loss.item()]", "history.append(images[:8].clone())"),
    ),
    "a large temporary": (
        "remember",
        ("train.py", "history[:] = [loss.item()]", "history[:] = [len(torch.empty(2**22))]"),
    ),
}

# The host chooses the next rows while the GPU works on the last ones, and waits once a step.
GPU_FILES = {
    "train.py": """\
import numpy as np
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
model = nn.Sequential(*layers, nn.Linear(2048, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
table = torch.randn(8192, 2048).to(device)


def choose_rows():
    first = int(np.random.permutation(100_000)[0]) % 7000
    return table[first : first + 1024]


def normalise(rows):
    rows = rows - rows.mean()
    return rows


def add_loss(total, loss):
    return total + loss.detach()


while True:
    total = 0
    for _ in range(4):
        rows = normalise(choose_rows())
        loss = nn.functional.cross_entropy(model(rows), rows[:, :10].argmax(1))
        loss.backward()
        total = add_loss(total, loss)
    optimizer.step()
    optimizer.zero_grad()
    last_loss = float(total)
"""
}
GPU_HARMLESS = [
    ("train.py", "import numpy", '"""Trains the network."""\n\nimport numpy'),
    ("train.py", "last_loss", "latest"),
]
GPU_REGRESSIONS = {
    "an .item() in the inner loop": (
        "add_loss",
        ("train.py", "total + loss.detach()", "total + loss.item()"),
    ),
    "an extra kernel": (
        "normalise",
        ("train.py", "    return rows\n", "    table @ table[:4096].T\n    return rows\n"),
    ),
}


def edited(files: dict[str, str], edits: list[tuple[str, str, str]]) -> dict[str, str]:
    files = dict(files)
    for name, old, new in edits:
        assert old in files[name], old
        files[name] = files[name].replace(old, new)
    return files
