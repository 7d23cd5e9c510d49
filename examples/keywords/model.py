"""The model of the keyword spotting example."""

import torch
from torch import Tensor, nn


class KeywordSpotter(nn.Module):
    """A 1-D CNN over the log spectrogram of one second of audio at 8 kHz."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(128), persistent=False)
        layers: list[nn.Module] = [nn.GroupNorm(1, 65)]
        for input_channels in (65, 48, 48):
            layers += [nn.Conv1d(input_channels, 48, 5, stride=2), nn.GroupNorm(4, 48), nn.ReLU()]
        self.convolutions = nn.Sequential(*layers)
        self.head = nn.Linear(48, 10)

    def forward(self, samples: Tensor) -> Tensor:
        spectrum = torch.stft(samples, 128, hop_length=100, window=self.window, return_complex=True)
        return self.head(self.convolutions(torch.log(spectrum.abs() + 1e-3)).amax(dim=2))


def build() -> nn.Module:
    """Return a new KeywordSpotter."""
    return KeywordSpotter()
