"""Further methods, the papers' analyses and tools. Run each as `python -m studies.NAME`.

From Python, `load` opens a trained model, and `score` tests an external one. docs/extending.md shows both.
"""

from studies._lib import import_check

import_check.check_imports()  # before anything imports `common` or `data`

from studies._lib.external_model import score  # noqa: E402
from studies._lib.trained import load  # noqa: E402

__all__ = ["load", "score"]
