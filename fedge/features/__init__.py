"""The outputs of a model's frozen prefix, which are computed once for each example and cached on disk."""
