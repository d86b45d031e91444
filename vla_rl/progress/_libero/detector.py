"""The detector: a small convolutional network that finds each class of landmark in a frame, and says what it is doing.

It marks the cells of a grid in which a class lies, as CenterNet does, and then describes the landmark from each marked
cell. Shapes: B frames, K classes, Q queries.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl.progress._libero.landmarks import CLASSES

IMAGE_SIZE = 160
GRID = 20  # cells along a side
CAMERAS = 4  # the main camera stands elsewhere in each of LIBERO's kinds of room
HEIGHT_UNIT = 0.1  # m
_WIDTH = 96
_QUERY_WIDTH = 192


class Description(NamedTuple):
    """What a cell says of a landmark. The last three are logits."""

    point: Tensor  # [Q, 2]: right and down, in cells from the frame's corner
    height: Tensor  # [Q]: above the table, in `HEIGHT_UNIT`
    opening: Tensor  # [Q]: the share of its travel that a drawer, door, knob or the gripper has opened
    held: Tensor  # [Q]
    ends: Tensor  # [Q, 2]: by LIBERO's rules, a joint is open or on; and it is closed or off
    rests_at: Tensor  # [Q, K]: by LIBERO's rules, an object is on or in a landmark of each class


class Detector(nn.Module):
    """Three stages of halving resolution, whose context flows back to the grid."""

    projections: Tensor  # [CAMERAS, 3, 4]: from a position to (x, y, 1) times its depth, in shares of the frame's side

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 48, 8, 4, 2, bias=False), nn.BatchNorm2d(48), nn.ReLU(inplace=True))
        self.fine = nn.Sequential(_convolution(48, 48), _convolution(48, _WIDTH, stride=2), _Residual(_WIDTH))
        self.middle = nn.Sequential(_convolution(_WIDTH, 128, stride=2), _Residual(128))
        self.coarse = nn.Sequential(_convolution(128, 160, stride=2), _Residual(160))
        self.places = nn.Parameter(torch.zeros(1, _WIDTH, GRID, GRID))  # heights follow from where things are
        self.from_coarse = nn.Conv2d(160, 128, 1)
        self.merged_middle = _convolution(128, 128)
        self.from_middle = nn.Conv2d(128, _WIDTH, 1)
        self.merged = _convolution(_WIDTH, _WIDTH)
        self.marks = nn.Conv2d(_WIDTH, len(CLASSES), 1)
        self.camera = nn.Linear(160, CAMERAS)
        self.classes = nn.Embedding(len(CLASSES), _QUERY_WIDTH)
        self.query = nn.Linear(2 * _WIDTH, _QUERY_WIDTH)
        self.hidden = nn.Linear(_QUERY_WIDTH, _QUERY_WIDTH)
        self.answer = nn.Linear(_QUERY_WIDTH, 7 + len(CLASSES))
        self.register_buffer("projections", torch.zeros(CAMERAS, 3, 4))
        nn.init.constant_(self.marks.bias, -6.0)  # type: ignore[arg-type]  # nearly every cell is empty
        nn.init.normal_(self.classes.weight, std=0.3)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return features [B, cells, C], and logits of marks [B, K, cells] and of cameras, for uint8 [B, h, w, 3]."""
        pixels = frames.permute(0, 3, 1, 2).float() / 64 - 2
        fine = self.fine(self.stem(pixels)) + self.places
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.merged_middle(middle + F.interpolate(self.from_coarse(coarse), scale_factor=2))
        context = fine + F.interpolate(self.from_middle(middle), scale_factor=2)
        merged = self.merged(context)
        features = torch.cat([merged, context], 1).flatten(2).mT
        return features, self.marks(merged).flatten(2), self.camera(coarse.mean((2, 3)))

    def describe(self, features: Tensor, frames: Tensor, classes: Tensor, cells: Tensor) -> Description:
        """Answer Q queries, each the number of a frame, of a class and of a cell."""
        hidden = F.gelu(self.query(features[frames, cells]) + self.classes(classes))
        answer = self.answer(hidden + F.gelu(self.hidden(hidden)))
        return Description(
            point=cell_centres(cells) + answer[:, :2],
            height=answer[:, 2],
            opening=answer[:, 3],
            held=answer[:, 4],
            ends=answer[:, 5:7],
            rests_at=answer[:, 7:] - 4,
        )


def cell_centres(cells: Tensor) -> Tensor:
    """Return [..., 2], right and down, for cells that are numbered row by row."""
    return torch.stack([cells % GRID, cells // GRID], -1) + 0.5


def unproject(projection: Tensor, points: Tensor, heights: Tensor) -> Tensor:
    """Return the positions [..., 3] at these heights in metres, on the rays through points [..., 2] of the grid."""
    inverse = torch.linalg.inv(projection[:, :3])
    eye = -inverse @ projection[:, 3]
    rays = F.pad(points / GRID, (0, 1), value=1.0) @ inverse.T
    return eye + rays * ((heights - eye[2]) / rays[..., 2].clamp(max=-0.05))[..., None]


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(_convolution(width, width), _convolution(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)
