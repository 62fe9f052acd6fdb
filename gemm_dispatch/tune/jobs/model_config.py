"""Turns `--model`'s argument into layers: a preset, a `config.json`, or a Hugging Face Hub id."""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gemm_dispatch.quant.config import MODELOPT_FILE, with_modelopt
from gemm_dispatch.quant.config_fields import unquoted
from gemm_dispatch.tune.jobs import model_fields as fields
from gemm_dispatch.tune.jobs.model_formats import layer_schemes
from gemm_dispatch.tune.jobs.model_module import build_experts
from gemm_dispatch.tune.jobs.presets import PRESETS, Model
from gemm_dispatch.tune.jobs.text_file import read_text

_CONFIG = "config.json"


def find_models(name: str, schemes: Sequence[str] = ()) -> list[Model]:
    """One for each kind of layer that `name` has, in its own formats or else in each of `schemes`.

    Raises `ValueError` with the cause.
    """
    if preset := PRESETS.get(name.lower()):
        return [replace(preset, scheme=scheme) for scheme in schemes] or [preset]
    path = _config_path(name, with_formats=not schemes)
    config, beside = _read_json(path), path.with_name(MODELOPT_FILE)
    if not schemes and path.name == _CONFIG and beside.exists():
        config = with_modelopt(config, _read_json(beside))
    try:
        return models_from_config(name, config, schemes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def models_from_config(
    name: str, config: dict[str, Any], schemes: Sequence[str] = ()
) -> list[Model]:
    text, models = fields.text_model(config), []
    for model, layers in _plain_models(name, config, text).items():
        if schemes:
            models += [replace(model, scheme=scheme) for scheme in schemes]
            continue
        try:
            pairs = layer_schemes(text, layers, model.experts, model.gated)
        except ValueError as error:
            raise ValueError(f"{error}; say with --format what you will run it in") from None
        models += [
            replace(model, scheme=w13, w2_scheme=None if w2 == w13 else w2) for w13, w2 in pairs
        ]
    return models


def _plain_models(
    name: str, config: dict[str, Any], text: dict[str, Any]
) -> dict[Model, Sequence[int]]:
    """Each shape of layer, with the numbers of the layers that have it."""
    fields.layer_count(text)  # before transformers tries to make millions
    latent, built, doubt = fields.latent_size(text), None, ""
    try:
        built = build_experts(config, text)
    except ValueError as error:
        doubt = str(error)
    # A model with code of its own may keep the `model_type` of the one that it grew from.
    for experts in built.layers if built else ():
        if latent not in (None, experts.hidden):
            built, doubt = None, f"transformers does not make this model's experts {latent} wide"
        elif (counts := fields.stated_experts(text)) and experts.number not in counts:
            built, doubt = None, f"transformers does not give this model {counts[0]} experts"
    if built is None:
        if doubt:
            print(f"{name}: {doubt}, so its sizes come from its fields", file=sys.stderr)
        model = fields.model_from_fields(name, text)
        return {model: fields.layers_like(model, text)}
    return {
        Model(
            name,
            experts.number,
            fields.top_k_of(text, experts.number, built.config),
            experts.hidden,
            experts.intermediate,
            gated=experts.gated,
            bias=experts.bias,
            interleaved=experts.interleaved,
            transposed=experts.transposed,
            gemms_transposed=experts.transposed,
        ): layers
        for experts, layers in built.layers.items()
    }


def _config_path(name: str, with_formats: bool) -> Path:
    path = Path(name)
    if path.is_dir():
        return path / _CONFIG
    if path.exists() or path.suffix == ".json":
        return path
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise ValueError(
            f"{name}: no such folder or file; nor is it a Hub id (owner/name) or a preset "
            f"({', '.join(PRESETS)}, or all)"
        )
    return _download_config(name, with_formats)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        text = read_text(path, "a model's config.json")
        if text.startswith("version https://git-lfs"):
            raise ValueError("a Git LFS pointer, not the file itself; run `git lfs pull`")
        config = unquoted(json.loads(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(config).__name__}")
    return config


def _download_config(hub_id: str, with_formats: bool) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            EntryNotFoundError,
            LocalEntryNotFoundError,
        )
    except ImportError:
        raise ValueError(
            f"{hub_id}: no such folder, and a Hub id needs `pip install huggingface_hub`"
        ) from None
    try:
        path = Path(hf_hub_download(hub_id, _CONFIG))
        if with_formats:
            with contextlib.suppress(EntryNotFoundError):
                hf_hub_download(hub_id, MODELOPT_FILE)  # into the same folder
    except Exception as error:  # its errors share no base class with its HTTP client's
        # That one's own text blames the connection, where a mistyped folder is as likely.
        is_unanswered = isinstance(error, LocalEntryNotFoundError)
        cause = " ".join(str((is_unanswered and error.__cause__) or error).split())
        raise ValueError(f"{hub_id}: no such folder, and the Hub gave no config: {cause}") from None
    return path
