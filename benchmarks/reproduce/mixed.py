"""Holds seeded studies that mix every feature to the laws, and counts the refusals."""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

import npusim
from npusim.base.progress import with_progress

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from linked_studies import check_laws, linked
from mixed_studies import write_networks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=1000, help="the first seed")
parser.add_argument("--studies", type=int, default=1000)
options = parser.parse_args()

refused = broken = 0
with tempfile.TemporaryDirectory() as folder:
    networks = write_networks(Path(folder))
    for seed in with_progress("Studies", range(options.first, options.first + options.studies)):
        try:
            check_laws(linked(seed, networks))
        except npusim.InputError as error:
            refused += 1
            print(f"seed {seed} is refused: {error}", flush=True)
        except Exception:
            broken += 1
            print(f"seed {seed} breaks a law: {traceback.format_exc(limit=-2)}", flush=True)
print(f"Of {options.studies:,} studies, {refused} are refused and {broken} break a law.")
