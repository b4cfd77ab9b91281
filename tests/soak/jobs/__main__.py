import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from ..stores import STORES
from .run import soak

parser = argparse.ArgumentParser("python -m soak.jobs")
parser.add_argument("--store", choices=STORES, help="default: each in turn")
for name, default in {"seconds": 20, "seed": 1}.items():
    parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
options = parser.parse_args()

for store in [options.store] if options.store else STORES:
    folder = Path(tempfile.mkdtemp(prefix="simpleio-soak-"))
    broken, counts = soak(folder, store, options.seconds, options.seed)
    print(f"{store}:", ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())), flush=True)
    if broken:
        sys.exit("\n".join([*broken[:20], f"{len(broken)} promises broke; the log is in {folder}"]))
    shutil.rmtree(folder)
