"""Detect a user's common.py or data.py, which Python imports from the working directory instead of this package's."""

import importlib.util
import re
import sys
from pathlib import Path

API_VERSION = 5
# What the module has in every release, and so in a user's edited copy too.
DEFINITIONS = {"common": rb"class Run\b", "data": rb"def sample_tasks\("}


def check_imports() -> None:
    """Raise if `common` or `data` would resolve to an unrelated or outdated module. This does not execute it."""
    for name, definition in DEFINITIONS.items():
        spec = importlib.util.find_spec(name)
        if spec is None:
            continue
        source = Path(spec.origin).read_bytes() if spec.origin else b""
        path = spec.origin or next(iter(spec.submodule_search_locations or [name]))
        if not re.search(definition, source):
            message = f"{path} shadows robust-maml's {name}.py: rename it, or change the working directory"
        elif not re.search(rb"^API_VERSION = %d\b" % API_VERSION, source, re.MULTILINE):
            message = f"{path} is from another release of robust-maml: replace it with this release's"
        else:
            continue
        raise SystemExit(f"error: {message}") if sys.argv[:1] == ["-m"] else ImportError(message)
