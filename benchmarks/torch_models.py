"""The JAX models' layers in eager PyTorch, under `torch.autocast`."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from benchmarks.models import GPT, MLP, ResNet
from benchmarks.timing import seconds_per_step


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, project: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            conv_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            conv_norm(width, 4 * width, 1),
        )
        self.shortcut = conv_norm(inputs, 4 * width, 1, stride) if project else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet(sizes: ResNet) -> nn.Module:
    channels = sizes.width
    layers = [conv_norm(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(sizes.depths):
        width = sizes.width * 2**stage
        for index in range(depth):
            layers.append(Bottleneck(channels, width, 2 if stage and not index else 1, not index))
            channels = 4 * width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, sizes.classes)]
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


class FeedForward(nn.Sequential):
    def __init__(self, width: int) -> None:
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        super().__init__(nn.LayerNorm(width), up, nn.GELU("tanh"), down)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def mlp(sizes: MLP) -> nn.Module:
    layers = (FeedForward(sizes.width) for _ in range(sizes.layers))
    head = nn.LayerNorm(sizes.width), nn.Linear(sizes.width, sizes.vocabulary, bias=False)
    return nn.Sequential(nn.Embedding(sizes.vocabulary, sizes.width), *layers, *head)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = FeedForward(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y, projections = self.norm(x), (self.q, self.k, self.v)
        q, k, v = (f(y).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in projections)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, sizes: GPT) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.positions = nn.Parameter(torch.randn(sizes.length, sizes.width))
        self.blocks = nn.ModuleList(Block(sizes.width, sizes.heads) for _ in range(sizes.layers))
        self.norm = nn.LayerNorm(sizes.width)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def runner(sizes: ResNet | GPT | MLP, mode: str, device: str) -> Callable[[int], None]:
    """A function that takes so many steps, and waits for them."""
    on_gpu = device == "cuda"
    torch.backends.cudnn.benchmark = True
    inputs, labels = (torch.tensor(x, device=device) for x in sizes.batch())
    labels = labels.long().flatten()
    if isinstance(sizes, ResNet):
        model, inputs = resnet(sizes).to(device), inputs.permute(0, 3, 1, 2)
        optimizer = torch.optim.SGD(model.parameters(), 1e-2, 0.9, fused=on_gpu)
    else:
        model = (Decoder if isinstance(sizes, GPT) else mlp)(sizes).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=on_gpu)
    model.train(mode != "apply")

    def step() -> None:
        with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(mode != "apply"):
            if mode == "apply":
                model(inputs).float()
                return
            loss = functional.cross_entropy(model(inputs).flatten(0, -2), labels)
        loss.backward()
        if mode == "train":
            optimizer.step()
        optimizer.zero_grad()

    def run(steps: int) -> None:
        for _ in range(steps):
            step()
        if on_gpu:
            torch.cuda.synchronize()

    return run


def measure(sizes: ResNet | GPT, mode: str, device: str, seconds: float) -> dict[str, float]:
    """Examples a second and, on a GPU, peak memory. Empty if PyTorch cannot use the device."""
    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        return {}
    run = runner(sizes, mode, device)
    figures = {"examples_per_second": sizes.batch_size / seconds_per_step(run, seconds)}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # Forgets cuDNN's trial workspaces.
        run(1)
        figures["peak_bytes"] = torch.cuda.max_memory_allocated()
    return figures
