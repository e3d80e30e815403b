"""Importing this makes the checkout's packages importable, with no install and no C++ build."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

sys.path.insert(0, str(ROOT))
if "sdc_models" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("sdc_models", ROOT / "models" / "__init__.py")
    assert _spec and _spec.loader
    sys.modules["sdc_models"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sdc_models"])
