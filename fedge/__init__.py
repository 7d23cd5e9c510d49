"""Federated learning for small devices on unreliable networks: the shared code and the library API."""

import os
import sys

if sys.platform == "win32":
    raise ImportError("fedge runs on Linux and macOS. On Windows, install it under WSL.")

# onnxruntime reads this variable when it loads, and user code may import it before fedge opens a session.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if _onnxruntime := sys.modules.get("onnxruntime"):
    _onnxruntime.disable_telemetry_events()
