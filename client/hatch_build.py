"""Puts `trainshed_core` into the client's wheel and sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeCore(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_sdist = (root / "PKG-INFO").exists()
        core = (root if is_sdist else root.parent / "core") / "trainshed_core"
        build_data["force_include"][str(core)] = "trainshed_core"
