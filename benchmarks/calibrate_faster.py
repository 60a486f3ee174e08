"""Does `faster` say "nothing helped" of a script that is already at its best?

    python benchmarks/calibrate_faster.py [--searches 10] [--budget 300] [--bfloat16]

The script spends its time in large matrix products, with a fused optimiser and a loader that costs
next to nothing. On a CPU with fast bfloat16 it is at its best only with --bfloat16.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import benchbed

SCRIPT = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512), nn.Linear(512, 10))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
inputs = torch.randn(8, 512, 512)
loader = torch.utils.data.DataLoader(inputs, batch_size=None)
while True:
    for batch in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled={bfloat16}):
            loss = nn.functional.cross_entropy(model(batch), batch[:, :10].argmax(1))
        loss.backward()
        optimizer.step()
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=10)
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--bfloat16", action="store_true", help="the script uses autocast")
    given = parser.parse_args()
    answers = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("train.py").write_text(SCRIPT.format(bfloat16=given.bfloat16))
        for _ in range(given.searches):
            with contextlib.redirect_stdout(io.StringIO()):
                tried = benchbed.faster(benchbed.script("python train.py"), budget=given.budget)
            answers.append(next(iter(tried.query("recommended").levers), "nothing helped"))
            print(answers[-1], tried.set_index("levers").speedup.round(2).to_dict(), flush=True)
    print(f"Nothing helped in {answers.count('nothing helped')} of {len(answers)} searches.")
