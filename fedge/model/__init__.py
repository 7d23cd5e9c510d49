"""A compiled model: its graphs, the layout of its weights, its onnxruntime sessions and its export."""
