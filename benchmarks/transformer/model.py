import torch
from torch import Tensor, nn

CHARACTER_COUNT = 65
SEQUENCE_LENGTH = 32
WIDTH = 80


class CharacterTransformer(nn.Module):
    """Two causal pre-norm Transformer layers that output logits for the next character at each position."""

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTER_COUNT, WIDTH)
        self.positions = nn.Embedding(SEQUENCE_LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTER_COUNT))

    def forward(self, text: Tensor) -> Tensor:
        states = self.characters(text) + self.positions(torch.arange(SEQUENCE_LENGTH))
        mask = nn.Transformer.generate_square_subsequent_mask(SEQUENCE_LENGTH)
        for layer in self.layers:
            states = layer(states, mask)
        return self.head(states)


def build() -> nn.Module:
    """Return a CharacterTransformer, which has 168,865 parameters."""
    return CharacterTransformer()
