"""DP-SGD: training with clipped per-example gradients and noise."""
