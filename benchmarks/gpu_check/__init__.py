"""One command for whoever has a GPU: `make gpu-check`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
