"""Sort each speaker's recordings into a directory per digit, and hold out the data set's test split."""

import argparse
import shutil
from pathlib import Path

TEST_RECORDING_COUNT = 5  # For each speaker and digit.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recordings", type=Path, help="the data set's recordings directory")
parser.add_argument("--out", type=Path, default=Path(__file__).with_name("data"))
args = parser.parse_args()
if args.out.exists():
    parser.error(f"{args.out} already exists. Remove it, or choose another --out")
paths = list(args.recordings.glob("[0-9]_*_[0-9]*.wav"))
if not paths:
    parser.error(f"{args.recordings} should contain files named like 7_jackson_32.wav")

for path in paths:
    digit, speaker, index = path.stem.split("_")
    directory = args.out / ("test" if int(index) < TEST_RECORDING_COUNT else f"devices/{speaker}") / digit
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, directory)
print(f"{len(paths)} recordings are in {args.out}/devices and {args.out}/test.")
