"""Tests otptorch on this host. Run it with the Python that has torch: python3 run.py"""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Neither the host's Python nor the kit's folder is ours to write in.
    sys.dont_write_bytecode = True
    kit = Path(__file__).resolve().parent
    sys.path.insert(0, str(kit / "project"))

    from gpu_kit.acceptance import main

    sys.exit(main(kit))
