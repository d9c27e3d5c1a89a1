"""The PyTorch side of networks.py: the same networks, channels last.

Strided convolutions pad both sides here and one side in Flax, for the same arithmetic.
"""

from functools import partial

import torch
from torch import nn


def alexnet() -> nn.Module:
    steps: list[nn.Module] = []
    previous = 3
    for i, features in enumerate((64, 192, 384, 256, 256)):
        steps.append(nn.Conv2d(previous, features, 3, stride=2 if i == 0 else 1, padding=1))
        if i in (0, 1, 4):
            steps.append(nn.MaxPool2d(2))
        steps.append(nn.ReLU(inplace=True))
        previous = features
    steps.append(nn.Flatten())
    for features in (1024, 4096):
        steps += [nn.Dropout(0.5), nn.Linear(features, 4096), nn.ReLU(inplace=True)]
    return nn.Sequential(*steps, nn.Linear(4096, 10))


def conv_norm(m: int, n: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(m, n, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(n)]


def vgg16() -> nn.Module:
    steps: list[nn.Module] = []
    previous = 3
    for features, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            steps += [*conv_norm(previous, features, 3), nn.ReLU(inplace=True)]
            previous = features
        steps.insert(-1, nn.MaxPool2d(2))  # Before the last ReLU, as in Flax.
    steps.append(nn.Flatten())
    for _ in range(2):
        steps += [nn.Linear(512, 512), nn.ReLU(inplace=True), nn.Dropout(0.5)]
    return nn.Sequential(*steps, nn.Linear(512, 10))


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class SqueezeExcite(nn.Sequential):
    def __init__(self, features: int, hidden: int) -> None:
        super().__init__(nn.Linear(features, hidden), nn.SiLU(), nn.Linear(hidden, features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x.mean((2, 3))).sigmoid()[:, :, None, None]


def efficientnetv2() -> nn.Module:
    silu = partial(nn.SiLU, inplace=True)
    steps = [*conv_norm(3, 32, 3, 2), silu(), *conv_norm(32, 16, 3), silu()]
    previous = 16
    for features, blocks, first_stride, expansion, fused in (
        (32, 2, 2, 4, True),
        (48, 2, 2, 4, True),
        (96, 3, 2, 4, False),
        (112, 5, 1, 6, False),
        (192, 8, 2, 6, False),
    ):
        for i in range(blocks):
            wide, stride = previous * expansion, 1 if i else first_stride
            if fused:
                block = [*conv_norm(previous, wide, 3, stride), silu()]
            else:
                block = [*conv_norm(previous, wide, 1), silu()]
                block += [*conv_norm(wide, wide, 3, stride, groups=wide), silu()]
                block.append(SqueezeExcite(wide, previous // 4))
            steps.append((Residual if i else nn.Sequential)(*block, *conv_norm(wide, features, 1)))
            previous = features
    steps += [*conv_norm(previous, 1280, 1), silu(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*steps, nn.Dropout(0.2), nn.Linear(1280, 10))


def fast_cnn() -> nn.Module:
    def unit(m: int, n: int, *pool: nn.Module) -> list[nn.Module]:
        conv, norm = conv_norm(m, n, 3)
        norm.weight.requires_grad_(False)
        return [conv, *pool, norm, nn.GELU()]

    whitening = nn.Conv2d(3, 24, 2, bias=False).requires_grad_(False)
    steps = [nn.ReplicationPad2d((0, 1, 0, 1)), whitening, nn.GELU()]
    for m, n, depth in (24, 64, 1), (64, 256, 2), (256, 256, 2):
        branch = [step for _ in range(depth) for step in unit(n, n)]
        steps += [*unit(m, n, nn.MaxPool2d(2)), Residual(*branch)]
    return nn.Sequential(*steps, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(256, 10))


NETWORKS = {
    "fast-cnn": fast_cnn,
    "alexnet": alexnet,
    "vgg16": vgg16,
    "efficientnetv2": efficientnetv2,
}


class Workload:
    """One network and one batch, compiled in `mode` or else eager. Each method waits."""

    def __init__(
        self, network: str, precision: str, batch_size: int, *, device: str, mode: str | None
    ) -> None:
        torch.manual_seed(0)
        self._on_gpu = device == "gpu"
        place = "cuda" if self._on_gpu else "cpu"
        self._model = NETWORKS[network]().to(place, memory_format=torch.channels_last)
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.SGD(trained, 0.01, momentum=0.9, fused=True)
        self._autocast = partial(torch.autocast, place, torch.bfloat16, precision == "bfloat16")
        self._images = (torch.rand(batch_size, 32, 32, 3, device=place) - 0.5).permute(0, 3, 1, 2)
        self._labels = torch.randint(10, (batch_size,), device=place)
        if self._on_gpu:
            # JAX too tunes its kernels, and uses TensorFloat-32 for float32.
            torch.backends.cudnn.benchmark = True
            torch.set_float32_matmul_precision("high")

        def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return nn.functional.cross_entropy(self._model(images), labels)

        # A CPU compiles only in a rehearsal, which traces both passes but builds no C++.
        how = {"mode": mode} if self._on_gpu else {"backend": "aot_eager"}
        # Not `Module.compile`, which silently leaves an `nn.Sequential` eager.
        self._loss = torch.compile(loss, fullgraph=True, **how) if mode else loss
        self.facts = {
            "device": device,
            "device_name": torch.cuda.get_device_name() if self._on_gpu else "cpu",
            "versions": f"PyTorch {torch.__version__}",
            "weights": sum(weight.numel() for weight in trained),
        }

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self._optimizer.zero_grad()
            with self._autocast():
                loss = self._loss(self._images, self._labels)
            loss.backward()
            self._optimizer.step()
        self._wait()

    def evaluate(self, steps: int) -> None:
        if self._model.training:
            self._model.eval()
        with torch.inference_mode(), self._autocast():
            for _ in range(steps):
                self._model(self._images)
        self._wait()

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
