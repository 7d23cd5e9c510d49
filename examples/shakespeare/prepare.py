"""Write each role's lines as one device's examples, and hold out the last tenth as the test set."""

import argparse
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

ALPHABET = "\n !$&',-.3:;?ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
SEQUENCE_LENGTH = 40  # The number of characters in an example.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="the data set's input.txt")
parser.add_argument("--out", type=Path, default=Path(__file__).with_name("data"))
parser.add_argument("--roles", type=int, default=100, help="number of roles, longest first (default: 100)")
args = parser.parse_args()
if args.out.exists():
    parser.error(f"{args.out} already exists. Remove it, or choose another --out")

text_by_role = defaultdict(str)
for speech in args.text.read_text().split("\n\n"):
    speaker, _, lines = speech.strip().partition(":\n")
    if lines:
        text_by_role[re.sub(r"\W+", "-", speaker.lower())] += lines + "\n"
roles = [role for role in text_by_role if len(text_by_role[role]) > 10 * SEQUENCE_LENGTH]
roles = sorted(roles, key=lambda role: -len(text_by_role[role]))[: args.roles]
if not roles:
    parser.error(f"{args.text} should contain speeches, each under a line like 'ROMEO:'")

(args.out / "devices").mkdir(parents=True)
test_rows = []
for role in roles:
    character_indices = np.array([ALPHABET.index(character) for character in text_by_role[role]])
    rows = np.lib.stride_tricks.sliding_window_view(character_indices, SEQUENCE_LENGTH + 1)[::SEQUENCE_LENGTH]
    train_rows, role_test_rows = np.split(rows, [len(rows) * 9 // 10])
    np.savez(args.out / "devices" / role, x=train_rows[:, :-1], y=train_rows[:, 1:])
    test_rows.extend(role_test_rows)
np.savez(args.out / "test", x=np.array(test_rows)[:, :-1], y=np.array(test_rows)[:, 1:])
print(f"{len(roles)} roles are in {args.out}/devices, and their last lines in {args.out}/test.npz.")
