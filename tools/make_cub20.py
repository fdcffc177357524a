"""Copy the 20 classes of CUB that docs/results.md uses into train/ and test/ class directories."""

import argparse
import shutil
from pathlib import Path

from dakb_mm.datasets.cub import read_cub
from dakb_mm.utils.errors import UserError

# Albatrosses, an ani, auklets, blackbirds, cormorants, cowbirds, crows and a grackle.
CLASS_IDS = {*range(1, 13), *range(23, 28), 29, 30, 49}


def main() -> None:
    """Parse the arguments and copy the images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cub", type=Path, help="the root of CUB-200-2011")
    parser.add_argument("out", type=Path, help="a new directory")
    args = parser.parse_args()
    if args.out.exists():
        raise SystemExit(f"error: {args.out} exists: give a new directory")
    try:
        table = read_cub(args.cub)
    except UserError as error:
        raise SystemExit(f"error: {error}") from error
    for split, records in table.splits.items():
        selected = [
            record for record in records if table.classes.index(record.label) + 1 in CLASS_IDS
        ]
        for record in selected:
            directory = args.out / split / Path(record.name).parent.name
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(record.name, directory)
        print(f"{args.out / split}: {len(selected)} images")


if __name__ == "__main__":
    main()
