"""The class that a file's name gives to all of its rows."""

import re
from pathlib import Path

from fedge.data.file_listing import get_data_stem
from fedge.data.value_parser import normalize_text
from fedge.errors import FedgeError
from fedge.settings import Data


def find_file_class(path: Path, data_settings: Data) -> int:
    """Return the index of the class whose words are in the name of `path`, or else of its directory.

    A class that is only a part of a longer match does not count. Raise FedgeError unless one remains.
    """
    classes = [_join_words(str(name)) for name in data_settings.classes]
    for name in (get_data_stem(path) or path.stem, path.absolute().parent.name):
        words = _join_words(name)
        matches = []
        for index in sorted(range(len(classes)), key=lambda index: -len(classes[index])):
            if classes[index].strip() and classes[index] in words:
                matches.append(index)
                words = words.replace(classes[index], " / ")
        if len(matches) == 1:
            return matches[0]
        if matches:
            found = " and ".join(repr(data_settings.classes[index]) for index in matches)
            raise FedgeError(f"The name of {path} has the classes {found}. Rename it, so that it has one.")
    class_list = ", ".join(map(str, data_settings.classes[:12]))
    raise FedgeError(f"The name of {path} has no class ({class_list}). Rename it, or extend data.classes.")


def _join_words(name: str) -> str:
    """Return the words and numbers of `name`, normalized, with a space around each."""
    words = re.findall(r"[^\W\d_]+|\d+", normalize_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    return f" {' '.join(str(int(word)) if word.isdecimal() else word for word in words)} "
