"""Write each state's loans as one bank's CSV file."""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", type=Path, help="lending_club, as a CSV file")
parser.add_argument("--out", type=Path, default=Path(__file__).with_name("data"))
args = parser.parse_args()
if args.out.exists():
    parser.error(f"{args.out} already exists. Remove it, or choose another --out")

loans_by_state = defaultdict(list)
with args.table.open(newline="") as file:
    reader = csv.DictReader(file)
    if "addr_state" not in (reader.fieldnames or ()):
        parser.error(f"{args.table} should have a column addr_state")
    for loan in reader:
        loans_by_state[loan["addr_state"]].append(loan)

(args.out / "devices").mkdir(parents=True)
for state, loans in loans_by_state.items():
    with (args.out / "devices" / f"{state}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, reader.fieldnames)
        writer.writeheader()
        writer.writerows(loans)
print(f"{len(loans_by_state)} banks are in {args.out}/devices.")
