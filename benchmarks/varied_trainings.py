"""Small honest trainings of many kinds, with bugs to plant: python varied_trainings.py KIND[+BUG]

They are ordinary scripts that know nothing of benchbed. Each has a habit of its kind that can be
mistaken for a bug, which its docstring names. `calibrate_findings.py` runs them.
"""

import copy
import itertools
import os
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

KIND, _, BUG = sys.argv[1].partition("+")
ROWS, FEATURES, WIDTH, CLASSES, BATCH = 3200, 16, 32, 4, 32


def clusters() -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (ROWS,))
    return torch.randn(CLASSES, FEATURES)[labels] + torch.randn(ROWS, FEATURES), labels


def batches() -> Iterator[list[Tensor]]:
    loader = DataLoader(TensorDataset(*clusters()), BATCH, shuffle=True)
    while True:
        yield from loader


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    if BUG != "stale":
        optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def ppo() -> None:
    """A loader makes passes over each rollout, and the value loss grows with the rewards."""
    actor, critic = mlp(FEATURES, CLASSES), mlp(FEATURES, 1)
    optimizer = torch.optim.Adam(actor.parameters(), 1e-3)
    optimizer.add_param_group({"params": critic.parameters(), "maximize": BUG == "explosion"})
    while True:
        with torch.no_grad():
            # An episode has 16 moves, and each right move adds to the worth of the later ones.
            states = torch.randn(16, 16, FEATURES)
            policy = torch.distributions.Categorical(logits=actor(states))
            actions = policy.sample()
            returns = (actions == states[..., :CLASSES].argmax(-1)).float().cumsum(0)
            advantages = returns - returns.mean(1, keepdim=True)
            rollout = states, actions, policy.log_prob(actions), returns, advantages
        data = TensorDataset(*(part.flatten(0, 1) for part in rollout))
        for _ in range(2):
            for state, action, before, worth, advantage in DataLoader(data, BATCH, shuffle=True):
                now = torch.distributions.Categorical(logits=actor(state)).log_prob(action)
                ratio = (now - before).exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                update(optimizer, F.mse_loss(critic(state)[:, 0], worth) / 2 - gain.mean())


def gan() -> None:
    """The critic has a hinge loss, and is frozen and switched off for the generator's turn."""
    generator = nn.Sequential(nn.Linear(8, WIDTH), nn.BatchNorm1d(WIDTH), mlp(WIDTH, FEATURES))
    critic = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Dropout(0.1), mlp(WIDTH, 1))
    for_generator = torch.optim.Adam(generator.parameters(), 1e-3, (0.5, 0.999))
    for_critic = torch.optim.Adam(critic.parameters(), 1e-3, (0.5, 0.999))
    for real, _ in batches():
        fake = generator(torch.randn(BATCH, 8))
        critic.train().requires_grad_(True)
        update(for_critic, (F.relu(1 - critic(real)) + F.relu(1 + critic(fake.detach()))).mean())
        critic.eval().requires_grad_(False)
        update(for_generator, -critic(fake).mean())


def late_critic() -> None:
    """As in VQGAN, an autoencoder trains alone for a while before its critic joins in."""
    model = nn.ModuleList([mlp(FEATURES, FEATURES), mlp(FEATURES, 1)])
    coder, critic = model
    for_coder, for_critic = (torch.optim.Adam(part.parameters(), 1e-3) for part in model)
    for step, (real, _) in enumerate(batches()):
        fake = coder(real)
        loss = F.mse_loss(fake, real)
        if step >= 5000:
            errors = F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))
            update(for_critic, errors.mean())
            loss = loss + F.softplus(-critic(fake)).mean() / 10
        update(for_coder, loss)


def keras_gan() -> None:
    """Its `train_step` reports the generator's loss, which rises as the discriminator learns."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    def network(inputs: int, outputs: int) -> keras.Model:
        hidden = keras.layers.Dense(WIDTH, "leaky_relu")
        return keras.Sequential([keras.Input((inputs,)), hidden, keras.layers.Dense(outputs)])

    class Pair(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.maker, self.judge = network(8, FEATURES), network(FEATURES, 1)
            self.for_maker = keras.optimizers.Adam(2e-4)
            self.for_judge = keras.optimizers.Adam(2e-3)
            self.built = True

        def train_step(self, real: Tensor) -> dict[str, Tensor]:
            fake = self.maker(torch.randn(len(real), 8))
            errors = F.softplus(-self.judge(real)) + F.softplus(self.judge(fake.detach()))
            descend(self.for_judge, self.judge, errors.mean())
            loss = F.softplus(-self.judge(fake)).mean()
            if BUG != "idle-generator":
                descend(self.for_maker, self.maker, loss)
            return {"loss": loss.detach()}

    def descend(optimizer: keras.Optimizer, part: keras.Model, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, [weight.value for weight in part.trainable_weights])
        with torch.no_grad():
            optimizer.apply(list(gradients), part.trainable_weights)

    pair = Pair()
    pair.compile()
    pair.fit(clusters()[0].numpy(), batch_size=BATCH, epochs=10**6, verbose=0)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU())
        self.router = nn.Linear(WIDTH, 32, bias=False)
        self.experts = nn.ModuleList(mlp(WIDTH, WIDTH) for _ in range(32))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.stem(inputs)
        share, chosen = self.router(hidden).softmax(1).topk(1)
        if BUG == "cancelled-router":
            share = share / share.sum(1, keepdim=True)
        mixed = torch.zeros_like(hidden)
        for number in chosen.unique().tolist():
            rows = chosen[:, 0] == number
            mixed[rows] = self.experts[number](hidden[rows]) * share[rows]
        return self.head(hidden + mixed if BUG == "bypassed-layer" else self.norm(hidden + mixed))


def experts() -> None:
    """A top-1 router leaves some experts without rows, and those are not called at all."""
    model = Experts()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for inputs, labels in batches():
        update(optimizer, F.cross_entropy(model(inputs), labels))


class LowRank(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.dropout = base.requires_grad_(False), nn.Dropout(0.1)
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.base(inputs) + self.up(self.down(self.dropout(inputs)))


def lora() -> None:
    """The second matrices start at zero, and the rate warms up from zero."""
    model = mlp(FEATURES, CLASSES)
    model[0], model[2] = LowRank(model[0]), LowRank(model[2])
    if BUG == "both-zero":
        nn.init.zeros_(model[0].down.weight)
    model.train(BUG != "eval")
    optimizer = torch.optim.AdamW(
        model.parameters(), 3e-3, weight_decay=0, maximize=BUG == "ascent"
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 50, 1))
    for inputs, labels in batches():
        loss = F.cross_entropy(model(inputs), labels)
        update(optimizer, loss)
        schedule.step()


def pretrained() -> nn.Sequential:
    def block(inputs: int) -> nn.Module:
        layers = nn.Linear(inputs, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.1)
        return nn.Sequential(*layers)

    backbone = nn.Sequential(block(FEATURES), block(WIDTH))
    return nn.Sequential(backbone, nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES))


def fine_tuning() -> None:
    """The first block is frozen and switched off, and so is the second block's batch norm."""
    model = pretrained()
    (first, second), _, head = model
    first.requires_grad_(False).eval()
    second[1].eval()
    groups = [{"params": second.parameters(), "lr": 1e-5}, {"params": head.parameters()}]
    optimizer = torch.optim.AdamW(groups[:1] if BUG == "forgotten-head" else groups, 1e-3)
    if BUG == "eval":
        model.eval()
    for inputs, labels in batches():
        update(optimizer, F.cross_entropy(model(inputs), labels))


def linear_probe() -> None:
    """The backbone is frozen only by no_grad(), and by being left out of the optimiser."""
    model = pretrained()
    backbone, head = model[0].eval(), model[2]
    trained = model if BUG == "no-grad" else head
    optimizer = torch.optim.SGD(trained.parameters(), 0.1)
    for inputs, labels in batches():
        with torch.no_grad():
            features = backbone(inputs)
        update(optimizer, F.cross_entropy(head(features), labels))


def unfreezing() -> None:
    """The optimiser has all the weights, but the backbone is frozen for the first 40 steps."""
    model = pretrained()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step, (inputs, labels) in enumerate(batches()):
        model[0].requires_grad_(step >= 40).train(step >= 40)
        update(optimizer, F.cross_entropy(model(inputs), labels))


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.time = nn.Linear(FEATURES, WIDTH), mlp(1, WIDTH)
        self.block, self.gate = mlp(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, FEATURES)
        for weight in (*self.gate.parameters(), *self.head.parameters()):
            nn.init.zeros_(weight)
        if BUG == "dead-units":
            nn.init.constant_(self.block[0].bias, -100)

    def forward(self, noisy: Tensor, level: Tensor) -> Tensor:
        hidden = self.stem(noisy)
        return self.head(hidden + self.gate(self.time(level)) * self.block(hidden))


def diffusion() -> None:
    """Its gate and head start at zero. It keeps an average, and its scaler skips a few updates."""
    model = Denoiser()
    average = copy.deepcopy(model).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, maximize=BUG == "ascent")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for step, (clean, _) in enumerate(batches()):
        level, noise = torch.rand(BATCH, 1), torch.randn_like(clean)
        with torch.autocast("cpu", torch.bfloat16 if BUG else torch.float16):
            guess = model((1 - level).sqrt() * clean + level.sqrt() * noise, level)
        loss = F.mse_loss(guess.float(), noise)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if BUG == "overflow" and step % 3:
            model.stem.bias.grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update(1024.0 if BUG == "overflow" else None)
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.01)


def byol() -> None:
    """The target is a copy inside the model. It is switched off, and only follows by averaging."""
    stem = nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1)
    online = nn.Sequential(*stem, mlp(WIDTH, WIDTH))
    target, predictor = copy.deepcopy(online).eval(), mlp(WIDTH, WIDTH)
    model = nn.ModuleDict({"online": online, "target": target, "predictor": predictor})
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for inputs, _ in batches():
        one, other = (F.dropout(inputs, 0.2) for _ in range(2))
        with torch.no_grad():
            wanted = target(other)
        guess = online(one) if BUG == "bypassed-layer" else predictor(online(one))
        update(optimizer, -F.cosine_similarity(guess, wanted).mean())
        for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0 if BUG == "fixed-target" else 0.01)


def prototypes() -> None:
    """As in SwAV and DINO, the last layer's gradients are dropped for the first passes."""
    model = nn.Sequential(mlp(FEATURES, WIDTH), nn.Linear(WIDTH, 8, bias=False))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step, (inputs, _) in enumerate(batches()):
        one, other = (model(F.dropout(inputs, 0.2)) for _ in range(2))
        wanted = ((other - other.mean(0)) / 0.1).softmax(1).detach()
        optimizer.zero_grad()
        F.cross_entropy(one, wanted).backward()
        if step < 5000:
            model[1].weight.grad = None
        optimizer.step()


def annealed_vae() -> None:
    """The weight of the divergence grows from zero, which raises the loss for a while."""
    encoder, decoder = mlp(FEATURES, 2 * FEATURES), mlp(FEATURES, FEATURES)
    optimizer = torch.optim.Adam(itertools.chain(encoder.parameters(), decoder.parameters()), 3e-3)
    for step, (inputs, _) in enumerate(batches()):
        mean, log_variance = encoder(inputs).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        error = (decoder(code) - inputs).square().sum(1).mean()
        update(optimizer, error + min(step / 1000, 1) * divergence)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[KIND.replace("-", "_")]()
