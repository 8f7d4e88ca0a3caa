"""common.py reads from top to bottom, and confines private PyTorch APIs to the fast path."""

import ast
import re

from helpers import PROJECT_ROOT

SOURCE = (PROJECT_ROOT / "common.py").read_text(encoding="utf-8")
IMPORTS, *TITLES_AND_TEXTS = re.split(r"^# =+ \d\. (.*)$", SOURCE, flags=re.M)
SECTIONS = dict(zip(TITLES_AND_TEXTS[::2], TITLES_AND_TEXTS[1::2], strict=True))


def list_used_names(text):
    nodes = ast.walk(ast.parse(text))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def list_defined_names(text):
    body = ast.parse(text).body
    constants = {target.id for node in body if isinstance(node, ast.Assign) for target in node.targets}
    return constants | {node.name for node in body if hasattr(node, "name")}


def test_each_section_uses_only_earlier_sections():
    texts = list(SECTIONS.values())
    forward_references = {
        name
        for index, text in enumerate(texts)
        for name in list_used_names(text) & list_defined_names("".join(texts[index + 1 :]))
    }
    assert len(texts) == 8
    assert forward_references == {"resolve_paths"}  # a Config takes settings from the checkpoint that it names


def test_first_section_uses_no_process_thread_file_or_parser():
    text = SECTIONS["backbones, attacks, evaluation"]
    assert "backward" in list_defined_names(text)
    assert not list_used_names(text) & {"dist", "threading", "os", "sys", "Path", "argparse", "say", "open", "Config"}


def test_private_pytorch_apis_are_only_in_the_fast_path():
    pattern = r"\b(?:torch|nn|dist|F)(?:\.\w+)*\._[a-zA-Z]\w*"
    assert [title for title, text in {"imports": IMPORTS, **SECTIONS}.items() if re.search(pattern, text)] == [
        "fast path"
    ]
