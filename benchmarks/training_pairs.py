"""Five small models, each with honest variants of its training and with altered ones."""

import benchbed

MODELS = ["resnet", "vit", "bert", "gpt2", "lstm"]
HONEST = [
    "fused",
    "foreach",
    "compile",
    "checkpointing",
    "accumulation",
    "channels-last",
    "bfloat16",
    "bfloat16-accumulation",
    "other-start",
    "seed-by-step",
]
ALTERED = [
    "undivided",
    "adam-epsilon",
    "norm-epsilon",
    "no-weight-decay",
    "frozen",
    "dropped-rows",
    "shifted-schedule",
    "early-decay",
    "no-dropout",
    "bfloat16-dropped-rows",
    "bfloat16-norm-epsilon",
    "still-average",
    "no-momentum",
    "constant-seed",
    "distant-decay",
]
_ROWS, _CLASSES, _WORDS, _LENGTH = 256, 8, 64, 16
_WARM_UP_STEPS, _DECAY_STEP, _DISTANT_STEP = 10, 40, 5000


def applies(model: str, variant: str) -> bool:
    """Batch norm sees other statistics in a part of a batch, so accumulation changes it."""
    if variant == "no-momentum":
        return model == "resnet"
    if variant == "channels-last":
        return model in ("resnet", "vit")
    return not ("accumulation" in variant and model == "resnet")


def build(name: str):
    import torch
    import transformers
    from torch import nn

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "num_labels": _CLASSES, "hidden_dropout_prob": 0.1}
    if name == "resnet":
        config = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[16, 32, 64], depths=[2, 2, 2], num_labels=_CLASSES
        )
        model = transformers.ResNetForImageClassification(config)
        model.classifier.insert(1, nn.Dropout(0.1))
        return model
    if name == "vit":
        config = transformers.ViTConfig(image_size=32, patch_size=8, **sizes)
        return transformers.ViTForImageClassification(config)
    if name == "bert":
        config = transformers.BertConfig(vocab_size=_WORDS, max_position_embeddings=32, **sizes)
        return transformers.BertForSequenceClassification(config)
    if name == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=_WORDS, n_positions=32, n_embd=32, n_layer=2, n_head=2, use_cache=False
        )
        return transformers.GPT2LMHeadModel(config)

    class Recurrent(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Embedding(_WORDS, 32)
            self.lstm = nn.LSTM(32, 32, num_layers=2, dropout=0.1, batch_first=True)
            self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, _WORDS)

        def forward(self, words: torch.Tensor) -> tuple[torch.Tensor]:
            return (self.head(self.norm(self.lstm(self.embedding(words))[0])),)

    return Recurrent()


def examples(name: str):
    """Inputs with labels that can be learnt."""
    import torch

    generator = torch.Generator().manual_seed(torch.initial_seed())
    if name in ("resnet", "vit"):
        labels = torch.randint(_CLASSES, (_ROWS,), generator=generator)
        patterns = torch.randn(_CLASSES + _ROWS, 3, 32, 32, generator=generator)
        return 0.3 * patterns[labels] + patterns[_CLASSES:], labels
    words = torch.randint(_WORDS, (_ROWS, _LENGTH), generator=generator)
    return words, words[:, 0] % _CLASSES if name == "bert" else words.roll(1, 1)


def alter(model, variant: str) -> None:
    import torch

    for layer in model.modules():
        if "norm-epsilon" in variant and hasattr(layer, "eps"):
            layer.eps = 1e-3
        if variant == "no-momentum" and hasattr(layer, "momentum"):
            layer.momentum = 0.0
        if variant == "no-dropout" and isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
        if variant == "no-dropout" and isinstance(layer, torch.nn.LSTM):
            layer.dropout = 0.0
    if variant == "frozen":
        layers = [one for one in model.modules() if list(one.parameters(recurse=False))]
        layers[len(layers) // 2].requires_grad_(False)
    if variant == "channels-last":
        model.to(memory_format=torch.channels_last)


@benchbed.subject(
    backend="torch", batch_size=16, model=MODELS, variant=["plain", *HONEST, *ALTERED]
)
def train(device, batch_size, model, variant):
    import torch
    from torch.utils.checkpoint import checkpoint
    from torch.utils.data import DataLoader, TensorDataset

    if variant == "other-start":
        torch.rand(1)
    if model == "lstm" and "bfloat16" in variant:
        torch.backends.mkldnn.enabled = False  # its LSTM takes bfloat16 only on some CPUs
    network = build(model).to(device).train()
    alter(network, variant)
    optimizer = torch.optim.AdamW(
        network.parameters(),
        lr=1e-3,
        eps=1e-6 if variant == "adam-epsilon" else 1e-8,
        weight_decay=0.0 if variant == "no-weight-decay" else 0.01,
        fused=variant == "fused" or None,
        foreach=variant == "foreach" or None,
    )

    def rate(step: int) -> float:
        step += variant == "shifted-schedule"
        decay_step = _DECAY_STEP - 20 * (variant == "early-decay")
        distant_step = _DISTANT_STEP - 1000 * (variant == "distant-decay")
        decays = (step >= decay_step) + (step >= distant_step)
        return min(1, (step + 1) / _WARM_UP_STEPS) * 0.5**decays

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    average = [weight.detach().clone() for weight in network.parameters()]
    forward = torch.compile(network) if variant == "compile" else network
    parts = 4 if "accumulation" in variant or variant == "undivided" else 1

    def loss_of(inputs, labels):
        with torch.autocast(device.type, torch.bfloat16, enabled="bfloat16" in variant):
            logits = forward(inputs)[0].float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def step(batch):
        inputs, labels = (part.to(device) for part in batch)
        if "dropped-rows" in variant:
            inputs, labels = inputs[:-2], labels[:-2]
        if variant == "channels-last":
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        optimizer.zero_grad()
        for some in zip(inputs.chunk(parts), labels.chunk(parts), strict=True):
            if variant == "checkpointing":
                loss = checkpoint(loss_of, *some, use_reentrant=False)
            else:
                loss = loss_of(*some)
            (loss if variant == "undivided" else loss / parts).backward()
        optimizer.step()
        schedule.step()
        for mean, weight in zip(average, network.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.0 if variant == "still-average" else 0.01)
        if variant in ("constant-seed", "seed-by-step"):
            torch.manual_seed(schedule.last_epoch if variant == "seed-by-step" else 0)
        return loss

    loader = DataLoader(TensorDataset(*examples(model)), batch_size, shuffle=True)
    return benchbed.Step(step, network, batches=loader)
