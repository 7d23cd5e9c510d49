"""The model file's bytes, against those of the safetensors library."""

import numpy as np
import safetensors.numpy

from broker_server.run.output_files import ModelMetadata, encode_model, read_model


def test_model_file_has_the_bytes_that_the_library_writes(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {
        "z.weight": rng.standard_normal((3, 5), np.float32),
        'a."\u00e9"': rng.standard_normal(7).astype(np.float16),
        "count": np.array(9),
        "empty": np.zeros((0, 2), np.float32),
        "mask": np.array([True, False, True]),
    }
    metadata = ModelMetadata({"plan": 1}, [])
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"".join(encode_model(tensors, metadata)))
    assert read_model(path)[1] == metadata
    with safetensors.safe_open(path, "numpy") as file:
        assert path.read_bytes() == safetensors.numpy.save(tensors, file.metadata())
