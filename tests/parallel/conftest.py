import sys
from pathlib import Path

# Ranks receive a function by name, so they have to be able to import on_ranks.
sys.path.insert(0, str(Path(__file__).parent))
