"""The rules that translate ATen operators to ONNX nodes. `registry` documents their signatures.

A rule named `_lower_<operator>` or `_rewrite_<operator>` takes the arguments of that ATen operator in
schema order, and has the operator's semantics.
"""
