"""Copy the recordings into one directory for each device, and one for the held-out test subjects."""

import argparse
import shutil
from pathlib import Path

SENSOR_SUFFIXES = {"phone": "sp", "watch": "sw"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="the data set's DATA directory")
parser.add_argument("--out", type=Path, default=Path(__file__).with_name("data"))
parser.add_argument(
    "--sensors", choices=[*SENSOR_SUFFIXES, "both"], default="phone", help="both: two devices each"
)
args = parser.parse_args()

subject_directories = sorted(args.directory.glob("s[0-9][0-9]"))
if len(subject_directories) < 4:
    parser.error(f"{args.directory} should contain a directory for each person: s01, s02 and so on")
if args.out.exists():
    parser.error(f"{args.out} already exists. Remove it, or choose another --out")

test_subjects = subject_directories[3::4]
for subject in subject_directories:
    for sensor in SENSOR_SUFFIXES if args.sensors == "both" else [args.sensors]:
        if subject in test_subjects:
            output_directory = args.out / "test"
        else:
            output_directory = args.out / "devices" / f"{subject.name}-{sensor}"
        output_directory.mkdir(parents=True, exist_ok=True)
        for recording in subject.glob(f"*_{SENSOR_SUFFIXES[sensor]}.csv"):
            shutil.copy(recording, output_directory)
train_count = len(subject_directories) - len(test_subjects)
print(f"{train_count} people are in {args.out}/devices, and {len(test_subjects)} in {args.out}/test.")
