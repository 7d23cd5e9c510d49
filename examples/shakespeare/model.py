"""The model of the next-character prediction example."""

from torch import Tensor, nn


class NextCharacter(nn.Module):
    """A GRU that outputs logits for the 65 possible next characters at each position of a text."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(65, 16)
        self.gru = nn.GRU(16, 64, batch_first=True)
        self.head = nn.Linear(64, 65)

    def forward(self, text: Tensor) -> Tensor:
        states, _ = self.gru(self.embedding(text))
        return self.head(states)


def build() -> nn.Module:
    """Return a new NextCharacter model."""
    return NextCharacter()
