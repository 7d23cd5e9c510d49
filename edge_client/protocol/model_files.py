"""The locations of a device's models in its `--state` directory, and atomic operations on those files."""

import os
from contextlib import suppress
from pathlib import Path

from fedge.protocol.manifest import BEST_SLOT_SUFFIX, DEFAULT_SLOT
from fedge.storage import DirectoryDisk, Disk, sync_path, write_atomically


def get_model_name(slot: str) -> str:
    """Return the path, relative to the state directory, of the current model in `slot`."""
    if slot.endswith(BEST_SLOT_SUFFIX):
        return f"models/{slot}.onnx"
    return "model.onnx" if slot == DEFAULT_SLOT else f"models/{slot}/model.onnx"


def get_previous_name(slot: str) -> str:
    """Return the path of the model that the current one in `slot` has replaced."""
    return get_model_name(slot).removesuffix(".onnx") + ".previous.onnx"


class ModelFiles:
    """Model files on a simulated `disk`, which has no subdirectories."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.staging_name = "staged-model"  # It holds a model while its slots are changed.

    def read(self, name: str) -> memoryview:
        """Return the content of the file `name`, which is empty if the file does not exist."""
        return self._disk.read(self._translate_name(name))

    def write_staged(self, onnx: bytes, label: bytes) -> None:
        """Replace the file `staging_name` atomically and durably by `onnx` followed by `label`."""
        self._disk.write(self.staging_name, onnx + label)

    def copy(self, source_name: str, target_name: str) -> None:
        """Replace the file `target_name` atomically and durably by the file `source_name`."""
        self._disk.write(self._translate_name(target_name), self.read(source_name))

    def remove(self, name: str) -> None:
        """Delete the file `name`, if it exists."""
        self._disk.remove(self._translate_name(name))

    def _translate_name(self, name: str) -> str:
        return name.replace("/", "+")


class DirectoryModelFiles(ModelFiles):
    """Model files in a state directory. A model that is in two slots is stored once, as two hard links."""

    def __init__(self, state_directory: Path, fleet_directory: Path) -> None:
        """The staged model is in `fleet_directory`, since clients of two fleets may share the state."""
        super().__init__(DirectoryDisk(state_directory))
        self._directory = state_directory
        self.staging_name = f"{fleet_directory.name}/staged-model"

    def write_staged(self, onnx: bytes, label: bytes) -> None:
        write_atomically(self._directory / self.staging_name, [onnx, label])  # This copies no model.

    def copy(self, source_name: str, target_name: str) -> None:
        target = self._directory / target_name
        if not target.parent.exists():
            target.parent.mkdir(parents=True)
            sync_path(target.parent.parent)
        link = target.with_name(f".{target.name}.new")
        link.unlink(missing_ok=True)
        try:
            os.link(self._directory / source_name, link)
        except OSError:  # FAT and some network file systems have no hard links.
            super().copy(source_name, target_name)
            return
        link.replace(target)
        link.unlink(missing_ok=True)  # A rename does nothing if both names are links to one file.
        sync_path(target.parent)

    def remove(self, name: str) -> None:
        super().remove(name)
        if name.startswith("models/"):
            with suppress(OSError):  # The directory has other files.
                (self._directory / name).parent.rmdir()

    def _translate_name(self, name: str) -> str:
        return name
