"""The output of a study: rows as JSON and as a table, and a figure."""

import importlib
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import common
import data
from data import InputError
from studies._lib import table_formats

Row = table_formats.Row
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def import_optional(module: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or raise InputError with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this study cannot import {module} ({error}): pip install {package or module}") from error


def import_pyplot() -> Any:
    # Figures are only written to files. An inherited MPLBACKEND, as from Jupyter, may not be installed here.
    with patch.dict(os.environ, MPLBACKEND="Agg"):
        matplotlib = import_optional("matplotlib")
    matplotlib.rcParams["text.parse_math"] = False  # a name may contain $
    matplotlib.rcParams["pdf.fonttype"] = 42  # publishers reject the default Type 3 fonts
    return import_optional("matplotlib.pyplot")


def escape_legend_label(name: str) -> str:
    """Matplotlib omits a label that starts with an underscore."""
    return f" {name}" if name.startswith("_") else name


def show_image(axis: Any, image: Tensor) -> None:
    """Draw `image` (C, H, W) in [0, 1]."""
    axis.imshow(image.movedim(0, -1).squeeze(-1).cpu().numpy(), cmap="gray", vmin=0, vmax=1)


def summarize_tasks(per_task: Sequence[Tensor] | Tensor) -> dict[str, float]:
    """A table cell: the mean over tasks in percent, with its 95% interval."""
    mean, ci95 = common.compute_mean_ci95(torch.stack(list(per_task)).cpu())
    return {"mean": mean, "ci95": ci95}


def quote_argument(argument: object) -> str:
    """Quote for a shell. A leading ~ stays outside the quotes, where the shell expands it."""
    text = str(argument)
    return f"~/{shlex.quote(text[2:])}" if text.startswith("~/") else shlex.quote(text)


def format_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return " ".join([f"--{name}", *map(quote_argument, value if isinstance(value, list) else [value])])


def list_differing_flags(saved: dict[str, Any], config: common.Config) -> list[str]:
    """The flags that turn `config` into the `saved` settings, without runtime settings and those with no effect."""
    ignored = common.RUNTIME_FIELDS | config.get_inactive_settings().keys()
    return [
        format_flag(name, saved[name])
        for name, value in config.to_dict().items()
        if name not in ignored and saved.get(name, value) != value
    ]


def format_command(study: str, argv: Sequence[str] | None) -> str:
    """The command as it can be pasted, with ~ for the user's home directory."""
    arguments = []
    for argument in sys.argv[1:] if argv is None else argv:
        flag, separator, value = argument.partition("=")
        is_joined = argument.startswith("--") and separator and not value.startswith("-")
        arguments += [flag, value] if is_joined else [argument]
    home = re.escape(os.path.join(Path.home(), ""))
    quoted = [quote_argument(re.sub(f"^{home}", "~/", argument)) for argument in arguments]
    return " ".join([f"python -m studies.{study}", *quoted])


def read_output(file: Path) -> Any:
    """Read results.json or a study's JSON. Up to format 4, ci95 was 1.96 standard errors: convert it to Student's t."""
    content = common.read_file(file)
    task_flag = re.search(r"--(?:test_)?tasks (\d+)", content.get("command", ""))
    for row in content.get("results") or content.get("rows", []):
        task_count = row.get("tasks") or (int(task_flag[1]) if task_flag else 0)  # unknown only for hundreds of images
        for cell in [row, *row.values()] if task_count and content["format"] < 5 else []:
            if isinstance(cell, dict) and "ci95" in cell:
                cell["ci95"] *= common.compute_t_quantile(task_count - 1) / 1.96
    return content


def rotate_outputs(stem: Path, *suffixes: str) -> None:
    """Rename an existing STEM.json, or other suffixes, to STEM-1.json or the next free number."""
    stems = (f"{stem}-{number}" for number in itertools.count(1))
    free_stem = next(name for name in stems if not any(os.path.exists(name + suffix) for suffix in suffixes))
    for suffix in suffixes:
        if os.path.exists(f"{stem}{suffix}"):
            os.rename(f"{stem}{suffix}", free_stem + suffix)
            common.say(f"the earlier {stem}{suffix} is now {free_stem}{suffix}")


def split_figure_suffix(out: str | Path) -> tuple[Path, str]:
    """Split --out into a stem and the figure's suffix, which defaults to .png."""
    out = Path(out).expanduser()
    return (out.with_suffix(""), out.suffix) if out.suffix.lower() in FIGURE_SUFFIXES else (out, ".png")


def save_figure(figure: Any, path: Path) -> None:
    figure.savefig(path, dpi=110 if path.suffix == ".png" else 300)
    import_pyplot().close(figure)


def write_study(
    out: str | Path, study: str, argv: Sequence[str] | None, rows: list[Row], figure: Any = None, **metadata: Any
) -> None:
    """Print `rows`, and write them to OUT.json with the command that produced them. Save any `figure` beside it."""
    stem, figure_suffix = split_figure_suffix(out)
    file = Path(f"{stem}.json")
    content = {
        "format": common.FORMAT_VERSION,
        "study": study,
        "command": format_command(study, argv),
        "torch": str(torch.__version__),
        **metadata,
        "rows": rows,
    }
    table_formats.print_table(table_formats.format_markdown(rows))
    with data.lock_directory(stem.parent):
        if not file.exists() or file.read_bytes().strip() != json.dumps(content, indent=1).encode():
            rotate_outputs(stem, ".json", figure_suffix)
        common.write_file(file, content)
        if figure is not None:
            save_figure(figure, Path(f"{stem}{figure_suffix}"))
    common.say(f"wrote {file}" if figure is None else f"wrote {file} and {stem}{figure_suffix}")
