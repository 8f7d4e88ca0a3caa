"""Import a method script, built in or custom, and extract its model, its inner loop and the flags that it accepts."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from torch import nn

import common
from data import InputError

PROJECT_ROOT = Path(__file__).resolve().parents[2]  # not common.PROJECT_ROOT, as `common` may be a user's copy
METHODS = ("maml", "adml", "aq", "rmaml", "its_maml", "troba")
STUDY_METHODS = ("protonet", "corruptions_train", "class_means", "two_optimizers", "ridge")
DISPLAY_NAMES = {
    "maml": "MAML",
    "adml": "ADML",
    "aq": "AQ",
    "rmaml": "R-MAML",
    "its_maml": "ITS-MAML",
    "troba": "TROBA",
    "protonet": "ProtoNet",
    "class_means": "Class means",
    "two_optimizers": "ITS-MAML with two Adams",
    "ridge": "Ridge",
}


def import_script(name: str | Path) -> ModuleType:
    """Import a script by its method's name, or by its path."""
    if name in METHODS + STUDY_METHODS:
        return importlib.import_module(name if name in METHODS else f"studies.{name}")
    path = Path(name).expanduser().with_suffix(".py")
    file = next((file.resolve() for file in (path, PROJECT_ROOT / path) if file.is_file()), None)
    if file is None:
        raise InputError(f"'{name}' is neither a script's path nor one of {', '.join(METHODS + STUDY_METHODS)}")
    if file.stem in METHODS + STUDY_METHODS and file.parent in (PROJECT_ROOT, PROJECT_ROOT / "studies"):
        return import_script(file.stem)
    source = file.read_bytes()  # a checkpoint may have named this file, and importing it executes it
    if not (re.search(rb"^def main\(", source, re.M) and re.search(rb"Run\(|class Config\(\w+\.Config\)", source)):
        raise InputError(f"{file} is not a method script: it needs a main(config) that creates a common.Run")
    spec: Any = importlib.util.spec_from_file_location(f"script_{file.stem}", file)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(file.parent))  # for its sibling modules, as when it is run
    spec.loader.exec_module(module)
    return module


class _Intercepted(BaseException):
    """Stops a script's `main`, and carries a value out of it."""


def _intercept_run_method(module: ModuleType, config: common.Config, method_name: str, replacement: Callable) -> Any:
    """Call the script's `main` with a method of `common.Run` replaced, and return what `replacement` raises."""
    try:
        with patch.object(common.Run, method_name, replacement):
            module.main(config)
    except _Intercepted as intercepted:
        return intercepted.args[0]
    raise InputError(f"main in {module.__file__} must create a common.Run and call its steps()")


def extract_adapt_and_model(module: ModuleType, config: common.Config) -> tuple[common.Adapt, nn.Module]:
    """The inner loop and the model that the script passes to `common.Run`."""

    def raise_arguments(_: common.Run, config: common.Config, adapt: Callable, model: Any = None) -> NoReturn:
        raise _Intercepted((adapt, common.build_model(config) if model is None else model))

    return _intercept_run_method(module, config, "__init__", raise_arguments)


def extract_run(module: ModuleType, config: common.Config) -> common.Run:
    """The script's Run before its first step, with its splits and its identity."""

    def raise_run(run: common.Run) -> NoReturn:
        with run.directory.hold_lock():  # which releases the lock on exit
            raise _Intercepted(run)

    return _intercept_run_method(module, config, "steps", raise_run)


def group_flags(arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Split command-line arguments into (setting name, the flag with its values)."""
    groups: list[tuple[str, list[str]]] = []
    for argument in arguments:
        if argument.startswith("--") or not groups:
            groups.append((argument.removeprefix("--").removeprefix("no-").partition("=")[0], []))
        groups[-1][1].append(argument)
    return groups


def select_flags(config_type: type[common.Config], arguments: Sequence[str]) -> list[str]:
    """`arguments` without the flags that the script does not have, or that have no effect on it."""
    groups = [group for group in group_flags(arguments) if group[0] in config_type.get_field_specs()]
    while True:
        selected = [argument for _, flag in groups for argument in flag]
        try:
            common.parse(config_type, selected)
        except common.InactiveSettingError as error:
            groups = [group for group in groups if group[0] != error.name]
        else:
            return selected


def check_flags_used(arguments: Sequence[str], commands: Sequence[Sequence[str]]) -> None:
    """Raise InputError for a flag in `arguments` that `select_flags` removed from all of `commands`."""
    used_names = {name for command in commands for name, _ in group_flags(command)}
    for name, flag in group_flags(arguments):
        if name not in used_names:
            raise InputError(f"{flag[0]} is unknown to all of these scripts, or has no effect on them (see --help)")
