"""What a MODEL argument stands for."""

import os
import re
from pathlib import Path

from firstword.checkpoint.hub import HubRepo
from firstword.checkpoint.source import Folder, Source
from firstword.config import EngineOptions
from firstword.errors import ModelError


def locate(model: str, options: EngineOptions, refresh: bool = False) -> Source:
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return Folder(path)
    if os.path.exists(path):
        raise ModelError(f"{model!r} is not a folder. Give the folder that holds config.json.")
    if not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", model, re.ASCII):
        raise ModelError(f"There is no folder {model!r}, and it is not a hub id (owner/name).")
    return HubRepo(model, options.revision, options.cache_folder, refresh)
