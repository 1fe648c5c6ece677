#!/usr/bin/env python3
"""`visionrig export`, run from a checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
