"""Sort the images of solar cells into a directory per camera and class, and hold out a fifth for testing."""

import argparse
import shutil
from pathlib import Path

CAMERA_COUNT = 4
BLOCK_SIZE = 60  # Consecutive images are similar, so they stay together.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="the data set's directory that has labels.csv")
parser.add_argument("--out", type=Path, default=Path(__file__).with_name("data"))
args = parser.parse_args()
if args.out.exists():
    parser.error(f"{args.out} already exists. Remove it, or choose another --out")
if not (args.directory / "labels.csv").is_file():
    parser.error(f"{args.directory} should contain labels.csv and images")

lines = (args.directory / "labels.csv").read_text().splitlines()
for index, line in enumerate(lines):
    file_name, defect_probability, _ = line.split()
    camera_number = index // BLOCK_SIZE % (CAMERA_COUNT + 1)
    directory = args.out / (f"devices/camera-{camera_number}" if camera_number else "test")
    directory /= "defective" if float(defect_probability) > 0.5 else "functional"
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(args.directory / file_name, directory)
print(f"{len(lines)} images are in {args.out}/devices and {args.out}/test.")
