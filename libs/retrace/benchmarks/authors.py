"""The work that FAINT's authors do on every tick, in eager torch. Any weights take as long."""

import torch
from torch import Tensor, nn

from retrace.models.encoder import PATCH_PX, WIDTH, Block


class AuthorsTick(nn.Module):
    """Seven ViT-tiny passes at 224x224, the binocular decoder, and ResNet18 at 640x360.

    Their resizing, sequence encoder and filter are left out, which favours the baseline.
    """

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH_PX, PATCH_PX)
        self.vit = nn.Sequential(*(Block() for _ in range(12)))
        layer = nn.TransformerDecoderLayer(
            WIDTH, 4, 2 * WIDTH, activation="gelu", batch_first=True, norm_first=True
        )
        self.decoder = nn.TransformerDecoder(layer, 4)
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        self.resnet = nn.Sequential(
            _convolution(3, 64, 7, 2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            *map(_Residual, widths[:-1], widths[1:]),
        )
        self._frames, self._place = torch.randn(7, 3, 224, 224), torch.randn(1, 3, 360, 640)

    @torch.inference_mode()
    def forward(self) -> tuple[Tensor, Tensor]:
        patches = self.patches(self._frames).flatten(2).mT
        tokens = self.vit(torch.cat([patches[:, :1], patches], 1))  # 197, with a class token.
        return self.decoder(tokens[6:], tokens[5:6]), self.resnet(self._place)


class _Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(
            _convolution(before, after, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(after, after, 3, 1),
        )
        self.skip = nn.Identity() if stride == 1 else _convolution(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.main(x).add_(self.skip(x)))


def _convolution(before: int, after: int, side: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, side, stride, side // 2, bias=False), nn.BatchNorm2d(after)
    )
