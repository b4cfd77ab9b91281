import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from .run import soak
from .stores import STORES

parser = argparse.ArgumentParser("python -m soak")
parser.add_argument("--store", choices=STORES, help="default: each in turn")
for name, default in {"messages": 1_000_000, "faults": 10_000, "seconds": 480, "seed": 1}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
parser.add_argument("--sabotage", action="store_true", help="break deduplication, to see the checker fail")
options = vars(parser.parse_args())
chosen = options.pop("store")

for store in [chosen] if chosen else STORES:
    folder = Path(tempfile.mkdtemp(prefix="simpleio-soak-"))
    broken, counts = soak(folder, store, **options)
    print(f"{store}:", ", ".join(f"{name} {count:,}" for name, count in counts.items()), flush=True)
    if broken:
        sys.exit("\n".join([*broken[:20], f"{len(broken)} promises broke; the log is in {folder}"]))
    shutil.rmtree(folder)
