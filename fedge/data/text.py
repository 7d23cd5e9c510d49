"""Loading of a tokenizer on the server, and tokenization of a batch of texts."""

import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from fedge.data.lazy_array import LazyArray, compute_content_digest
from fedge.errors import FedgeError
from fedge.model.batch import MASK_NAME, TOKENS_NAME, Arrays
from fedge.model.input_spec import TensorSpec
from fedge.model.onnx_export import MAX_TOKENIZER_BYTES, decompress_tokenizer
from fedge.optional_dependencies import require_extra

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER_FILE = "tokenizer.json"
SEGMENTS_NAME = "token_type_ids"


def read_tokenizer(reference: str, base_directory: Path) -> bytes:
    """Return the compressed tokenizer.json that `reference` names: a file, a directory or a model on the hub.

    Raise FedgeError if it cannot be found or is invalid.
    """
    path = base_directory / Path(reference).expanduser()
    try:
        if path.is_dir():
            path /= TOKENIZER_FILE
        elif not path.exists() and path.suffix != ".json":
            with require_extra("media", "data.tokenizer"):
                from huggingface_hub import hf_hub_download
            path = Path(hf_hub_download(reference, TOKENIZER_FILE))
        if path.stat().st_size > MAX_TOKENIZER_BYTES:
            raise ValueError(f"it is larger than {MAX_TOKENIZER_BYTES >> 20} MiB")
        compressed = zlib.compress(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise FedgeError(
            f"data.tokenizer = {reference!r} cannot be loaded: {cause.rstrip('.')}. Name a {TOKENIZER_FILE}, "
            "a directory that has one, or a model on the Hugging Face hub."
        ) from None
    _parse_tokenizer(compressed, MAX_TOKENIZER_BYTES)
    return compressed


def compute_tokenizer_digest(compressed: bytes) -> str:
    """Return the hex digest of a tokenizer's content, which does not depend on the version of zlib."""
    return compute_content_digest(decompress_tokenizer(compressed).encode()).hex()


def _import_tokenizer_class() -> type["Tokenizer"]:
    with require_extra("media", "Reading text"):
        from tokenizers import Tokenizer
    return Tokenizer


@lru_cache(maxsize=1)
def _parse_tokenizer(compressed: bytes, max_length: int) -> tuple["Tokenizer", int]:
    """Return a tokenizer that truncates to `max_length`, and its largest token id."""
    tokenizer_class = _import_tokenizer_class()
    content = decompress_tokenizer(compressed)
    try:
        tokenizer = tokenizer_class.from_str(content)
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_length)
    except Exception as error:  # The library raises no narrower type.
        raise FedgeError(f"data.tokenizer is not a valid {TOKENIZER_FILE}: {error}.") from None
    return tokenizer, max(tokenizer.get_vocab().values(), default=0)


@dataclass(frozen=True)
class TextDecoder:
    """The `BatchDecoder` of texts. It pads to the maximum length, which `Plan.take_batch` then trims."""

    tokenizer: bytes  # As `read_tokenizer` returns it. Empty while a device prepares for a job.
    tokens_spec: TensorSpec
    input_names: tuple[str, ...]  # Empty if the model takes the tokens as its only, unnamed input.
    has_augmentations = False

    def __post_init__(self) -> None:
        """Raise FedgeError if the model cannot take the tokenizer's output."""
        spec = self.tokens_spec
        has_other_inputs = set(self.input_names) - {TOKENS_NAME, MASK_NAME, SEGMENTS_NAME}
        if has_other_inputs or spec.dtype != "int64" or len(spec.shape) != 1:
            raise FedgeError(
                f"data.text gives the integer sequences {TOKENS_NAME}, {MASK_NAME} and {SEGMENTS_NAME}, but "
                "the model takes other inputs. Remove model.input_shape and [model.inputs]."
            )
        if not self.tokenizer:
            _import_tokenizer_class()
            return
        _, largest_id = _parse_tokenizer(self.tokenizer, spec.shape[0])
        limit = -1 if spec.max_values is None else spec.max_values.to_numpy().max()
        if 0 <= limit < largest_id:
            raise FedgeError(
                f"data.tokenizer has token ids up to {largest_id}, but the model takes 0 to {limit}. "
                "Use the model's own tokenizer."
            )

    @cached_property
    def signature(self) -> bytes:
        """A digest of every setting that affects the result."""
        return compute_content_digest(msgspec.msgpack.encode(self))

    def decode_batch(self, items: LazyArray) -> Arrays:
        """Return the model's inputs for the texts `items`."""
        (max_length,) = self.tokens_spec.shape
        tokenizer, _ = _parse_tokenizer(self.tokenizer, max_length)
        tokens = np.full((len(items), max_length), self.tokens_spec.padding or 0, np.int64)
        mask = np.zeros_like(tokens)
        for row, text in enumerate(items.items):
            token_ids = tokenizer.encode(text).ids[:max_length]
            tokens[row, : len(token_ids)] = token_ids
            mask[row, : max(1, len(token_ids))] = 1  # Attention over no position would give NaN.
        arrays = {TOKENS_NAME: tokens, MASK_NAME: mask, SEGMENTS_NAME: np.zeros_like(tokens)}
        return {name: arrays[name] for name in self.input_names} or tokens
