"""The layers of `mini`'s networks. Shapes: B rows, S numbers in a state."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VIEW_WIDTH = 128  # of each camera's features
_CHANNELS = 48
_RIDGE = 0.01
_FREQUENCIES = (1.0, 2.0, 4.0, 8.0)  # radians for each standard deviation of the state
_BLOCKS = 3
PRIVILEGED_SIZE = 8  # LIBERO's: progress, whether the object is held, hand to object, and object to target
_OFFSET_UNIT = 0.03  # metres: offsets are read finely below this, and coarsely above
_FINGER_UNIT = 0.02  # metres
_HAND_DOWN = (torch.pi, 0.0, 0.0)  # axis-angle


class ViewEncoder(nn.Module):
    """Three convolutions. The instruction scales and shifts the middle one's channels (FiLM)."""

    def __init__(self, image_size: int, text_width: int, first_channels: int, last_channels: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, first_channels, 4, stride=4)
        self.middle = nn.Conv2d(first_channels, _CHANNELS, 3, stride=2, padding=1)
        self.film = nn.Linear(text_width, 2 * _CHANNELS)
        self.last = nn.Conv2d(_CHANNELS, last_channels, 3, stride=2, padding=1)
        side = (image_size // 4 + 3) // 4  # of the last feature map
        self.out = nn.Sequential(nn.Flatten(), nn.Linear(last_channels * side**2, VIEW_WIDTH), nn.LayerNorm(VIEW_WIDTH))

    def forward(self, images: Tensor, text: Tensor) -> Tensor:
        """Return a vector for each of `images` [B, h, w, 3], whose values go from 0 to 255."""
        pixels = (images.permute(0, 3, 1, 2) / 64).sub_(2)  # from -2 to 2
        x = self.middle(F.relu_(self.patches(pixels)))
        scale, shift = 0.1 * self.film(text).unflatten(1, (2, -1, 1, 1)).transpose(0, 1)
        x = F.relu_(x * (1 + scale) + shift)
        return self.out(F.relu_(self.last(x)))


def separating_projection(vectors: Tensor, width: int) -> nn.Linear:
    """Return a layer that starts by sending each of these instructions' `vectors` to a random code of its own.

    The instructions of one suite differ in a word or two, so their vectors are nearly equal. Under a random
    projection, telling them apart would take most of the training.
    """
    layer = nn.Linear(vectors.shape[1], width, bias=False)
    gram = vectors @ vectors.T + _RIDGE * torch.eye(len(vectors))
    layer.weight.data = torch.randn(width, len(vectors)) @ torch.linalg.solve(gram, vectors)
    return layer


class FourierFeatures(nn.Module):
    """A scaled state, with its sines and cosines. They let a small network act differently a centimetre away."""

    frequencies: Tensor

    def __init__(self, state_size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.tensor(_FREQUENCIES), persistent=False)
        self.out = nn.Linear(state_size * (1 + 2 * len(_FREQUENCIES)), width)

    def forward(self, state: Tensor) -> Tensor:
        """Return [B, width], for `state` [B, S]."""
        angles = (state[..., None] * self.frequencies).flatten(1)
        return self.out(torch.cat([state, angles.sin(), angles.cos()], 1))


class ResidualTrunk(nn.Module):
    """Residual blocks, each of which the instruction steers by FiLM."""

    def __init__(self, views: int, text_width: int, width: int) -> None:
        super().__init__()
        self.views = nn.Linear(views * VIEW_WIDTH, width)
        self.blocks = nn.ModuleList(_Block(text_width, width) for _ in range(_BLOCKS))
        self.norm = nn.LayerNorm(width)

    def forward(self, views: list[Tensor], arm: Tensor, text: Tensor) -> Tensor:
        """Return features [B, width]."""
        x = arm + self.views(torch.cat(views, 1))
        for block in self.blocks:
            x = block(x, text)
        return self.norm(x)


class RelativeTrunk(nn.Module):
    """Reads where things are from one another, and never where the hand is in the world.

    So what one demonstration shows holds wherever its objects stand.
    """

    def __init__(self, text_width: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(11 + text_width, width), nn.GELU(), nn.Linear(width, width), nn.GELU())

    @staticmethod
    def relations(state: Tensor, privileged: Tensor) -> Tensor:
        """Return [B, 11] of about unit size, from LIBERO's `state` [B, 8] and `privileged` [B, 8]."""
        _, held, offsets = privileged.split([1, 1, 6], 1)
        _, turn, finger, _ = state.split([3, 3, 1, 1], 1)
        tilt = turn - turn.new_tensor(_HAND_DOWN)
        return torch.cat([(offsets / _OFFSET_UNIT).asinh(), 2 * held, finger / _FINGER_UNIT, 2 * tilt], 1)

    def forward(self, relations: Tensor, text: Tensor) -> Tensor:
        """Return features [B, width]."""
        return self.layers(torch.cat([relations, text], 1))


class _Block(nn.Module):
    def __init__(self, text_width: int, width: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.film = nn.Linear(text_width, 2 * width)
        self.second = nn.Sequential(nn.GELU(), nn.Linear(width, width))

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        scale, shift = self.film(text).chunk(2, 1)
        return x + self.second(self.first(x) * (1 + scale) + shift)
