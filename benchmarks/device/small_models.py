"""Small models that are trained from scratch. This module imports only torch."""

from torch import nn


def build_mlp():
    """Build a 784-200-200-10 multilayer perceptron."""
    return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))


def build_lenet():
    """Build LeNet-5 with ReLU and max pooling."""
    return nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
        nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10),
    )  # fmt: skip


def build_mcmahan_cnn():
    """Build the MNIST network of McMahan et al., 2017: 1,663,370 parameters."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
        nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10),
    )  # fmt: skip


def build_depthwise_cnn():
    """Build a network of depthwise separable convolutions with batch normalization."""

    def build_block(in_channels, out_channels, kernel_size, stride=1, groups=1):
        convolution = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
        )
        return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]

    layers = build_block(3, 16, 3, stride=2)
    for in_channels, out_channels, stride in ((16, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += build_block(in_channels, in_channels, 3, stride, groups=in_channels) + build_block(
            in_channels, out_channels, 1
        )
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class CharacterLstm(nn.Module):
    """A next-character model for an alphabet of 65 characters."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(65, 8)
        self.lstm = nn.LSTM(8, 128, batch_first=True)
        self.head = nn.Linear(128, 65)

    def forward(self, x):
        return self.head(self.lstm(self.embedding(x))[0])
