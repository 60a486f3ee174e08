"""Trains for as many steps as each line of input asks, and answers with their seconds.

python in_turns.py mlp|resnet18|bert [traceml]
"""

import contextlib
import itertools
import os
import sys
import time

import torch

kind = sys.argv[1]
device = "cpu" if kind == "mlp" else "cuda"
torch.manual_seed(0)
if kind == "mlp":
    layers = torch.nn.Linear(784, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10)
    model, rows, batch = torch.nn.Sequential(*layers), torch.randn(8192, 784), 160
elif kind == "resnet18":
    from torchvision.models import resnet18

    model, rows, batch = resnet18(num_classes=10), torch.randn(8192, 3, 32, 32), 128
else:
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(num_labels=10))
    rows, batch = torch.randint(30000, (8192, 128)), 32
data = torch.utils.data.TensorDataset(rows, torch.randint(10, (len(rows),)))
loader = torch.utils.data.DataLoader(data, batch, shuffle=True)
optimizer = torch.optim.AdamW(model.to(device).parameters(), 1e-5)
batches = itertools.chain.from_iterable(itertools.repeat(loader))

traced = contextlib.nullcontext
if "traceml" in sys.argv:
    import traceml_ai

    traceml_ai.init(mode="auto")

    def traced():
        return traceml_ai.trace_step(model)


# Pipes of their own, since a launcher may take the standard streams.
with open(os.environ["ASKS"]) as asks, open(os.environ["ANSWERS"], "w", 1) as answers:  # noqa: PTH123
    for line in asks:
        began = time.perf_counter()
        for inputs, labels in itertools.islice(batches, int(line)):
            with traced():
                optimizer.zero_grad()
                outputs = model(inputs.to(device))
                outputs = getattr(outputs, "logits", outputs)
                torch.nn.functional.cross_entropy(outputs, labels.to(device)).backward()
                optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        print(time.perf_counter() - began, file=answers)
