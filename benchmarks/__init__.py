"""SpecPrec against its baselines. docs/performance.md gives the commands."""

import sys
from pathlib import Path

# The recipes are scripts that import each other by bare name.
sys.path.insert(0, str(Path(__file__).parent.parent / "recipes"))
