"""Finds a model's config files, on disk or on the hub."""

import os
import re
from pathlib import Path

import click

from itfs.cli.input.json_input import Fields, InputError, read_document

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_QUANT_CONFIG = "hf_quant_config.json"


class Checkpoint:
    """`model` is a config.json, its folder or a hub id."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._path = Path(model, "config.json") if os.path.isdir(model) else Path(model)
        # A mistyped path must not become a request to the hub.
        looks_like_path = model.lower().endswith(".json") or os.path.exists(model.partition("/")[0])
        self._on_hub = not looks_like_path and bool(_HUB_ID.fullmatch(model))

    def config(self) -> Fields:
        if not self._on_hub:
            return read_document(self._path)
        unknown = f"{self._model} is no file or folder, and"
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            raise InputError(f"{unknown} a hub id needs `pip install huggingface_hub`") from None
        try:
            path = hf_hub_download(self._model, "config.json")
        except Exception as error:  # the client lets its HTTP library's own exceptions through
            raise InputError(f"{unknown} the hub gave no config.json: {error}") from None
        return read_document(Path(path))

    def quant_config(self) -> Fields | None:
        """The file that ModelOpt writes beside config.json, if there is one."""
        if not self._on_hub:
            path = self._path.with_name(_QUANT_CONFIG)
            return read_document(path) if os.path.lexists(path) else None
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self._model, _QUANT_CONFIG))
        except errors.LocalEntryNotFoundError:
            click.echo(f"Warning: the hub is out of reach, so {_QUANT_CONFIG} is taken as absent.", err=True)
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise InputError(
                f"the hub did not say whether {self._model} has {_QUANT_CONFIG}: {error}"
            ) from None
        return read_document(path)
