"""Cheaper equivalents of torch functions for models with frozen layers. Other models keep their plans."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` as one matrix product. torch may copy a frozen weight for each example instead."""
    rows = input.reshape(-1, input.shape[-1])
    return F.linear(rows, weight, bias).reshape(*input.shape[:-1], weight.shape[0])


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention`, whose output is 0 for a query with every key masked.

    torch finds those queries with six passes over the scores. This finds them in the mask.
    """
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return F.dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    has_keys = (attn_mask != -math.inf).any(-1, keepdim=True)
    weights = (scores + torch.where(has_keys, attn_mask, 0.0)).softmax(-1)
    return (F.dropout(weights, dropout_p) @ value) * has_keys
