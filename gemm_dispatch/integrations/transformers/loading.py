"""`load_model`: `from_pretrained`, with the experts packed as published and run by us."""

from __future__ import annotations

import copy
import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.utils.hub import cached_file

from gemm_dispatch.integrations.transformers.checkpoint import read_headers
from gemm_dispatch.integrations.transformers.layer import IMPLEMENTATION
from gemm_dispatch.integrations.transformers.published import METHOD
from gemm_dispatch.quant import checks
from gemm_dispatch.quant.config import FIELDS, MODELOPT_FILE, with_modelopt

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision"),
    "subfolder",
)
_SHARDING = ("tp_plan", "tp_size", "device_mesh", "distributed_config")
_NOT_TAKEN = ("quantization_config", "gguf_file", "state_dict", "ignore_mismatched_sizes")
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    group_size: int | None = None,
    input_format: str | None = None,
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """A model whose experts run on gemm_dispatch, and stay in the checkpoint's format.

    Args:
        name_or_folder: a Hub id, or a folder with a `config.json`.
        format: quantises plain experts as they load; with `group_size`, as for `quantize`.
        input_format: "fp8" gives `int4` and `mxfp4` experts FP8 activations, published ones too,
            and "plain" takes them from a checkpoint that asks for them.
        model_class: such as `AutoModelForCausalLM`; by default the one that the config names.
        **kwargs: for `from_pretrained`.
    """
    name, wanted = _located(name_or_folder), _wanted(format, group_size, input_format)
    if kwargs.pop("experts_implementation", IMPLEMENTATION) != IMPLEMENTATION:
        raise ValueError(f"load_model has only experts_implementation={IMPLEMENTATION!r}")
    if refused := [option for option in _NOT_TAKEN if kwargs.pop(option, None)]:
        raise TypeError(f"load_model does not take {refused[0]}")
    hub = {option: kwargs[option] for option in _HUB_OPTIONS if option in kwargs}
    config = _config(name, hub, kwargs)
    if config.model_type == "gpt_oss" and (
        kwargs.get("use_kernels") or kwargs.get("kernel_config")
    ):
        raise ValueError("use_kernels would give gpt-oss's experts to another library")

    stated = _quantization(name, hub, config)
    own = stated.get("quantization_config")
    if isinstance(own, dict) and own.get("quant_method") == IMPLEMENTATION:
        if wanted and own.get("formats"):
            raise ValueError("format is for plain experts, and these are quantised already")
        if wanted:
            raise ValueError("a model that gemm_dispatch saved takes a format by quantize_experts")
        if input_format is not None:
            raise ValueError("a model that gemm_dispatch saved keeps the input_format that it had")
    else:
        _forget_quantization(config)
        request = {"stated": stated, "wanted": wanted, "input_format": input_format}
        request["key_mapping"] = kwargs.get("key_mapping")
        config.quantization_config = {"quant_method": METHOD, **request}
    if (stated or wanted) and (sharding := [o for o in _SHARDING if kwargs.get(o) is not None]):
        raise ValueError(f"transformers cannot shard packed weights, as {sharding[0]} asks")

    wants_report = kwargs.pop("output_loading_info", False)
    try:
        model, report = (model_class or _model_class(config)).from_pretrained(
            name,
            config=config,
            experts_implementation=IMPLEMENTATION,
            output_loading_info=True,
            **kwargs,
        )
    except json.JSONDecodeError as error:
        raise ValueError(f"the index of {name}'s shards is not valid JSON: {error}") from None
    except SafetensorError:  # it reads a shard before we do if the config has no dtype
        read_headers(sorted(map(str, Path(name).glob("*.safetensors"))))
        raise
    if missing := sorted(report["missing_keys"]):
        more = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(f"the checkpoint lacks {missing[0]}{more}")
    return (model, report) if wants_report else model


def _located(name_or_folder: str | os.PathLike[str]) -> str:
    name, path = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
    if path.is_dir():
        return str(path)
    if path.exists():
        raise NotADirectoryError(f"{name} is a file; pass the folder that has the config.json")
    if not isinstance(name_or_folder, str) or not _HUB_ID.fullmatch(name):
        raise FileNotFoundError(f"{name}: no such folder")
    return name


def _wanted(
    format: str | None, group_size: int | None, input_format: str | None
) -> tuple[str, int] | None:
    if format is None:
        if group_size is not None:
            raise ValueError("group_size needs a format")
        return None
    spec = checks.format_named(format, input_format)
    return spec.name, checks.group_size_for(spec, group_size)


def _config(name: str, hub: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """Takes from `kwargs` what belongs to the config, as `from_pretrained` would."""
    given = kwargs.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given)
    source = given or name
    try:
        fields, _ = PreTrainedConfig.get_config_dict(source, **hub)
    except OSError as error:
        if Path(source).exists():
            raise
        # Without an answer transformers blames the connection, where a typo is as likely.
        is_unanswered = isinstance(error.__cause__, LocalEntryNotFoundError)
        cause = "it was not reached" if is_unanswered else error
        raise OSError(f"{source}: no such folder, and the Hub gave no config: {cause}") from None
    if not isinstance(family := fields.get("model_type"), str):
        raise ValueError(f"{source} has no config.json with a model_type")
    read: Callable[..., Any]
    if family in _SAME_ARCHITECTURE and family not in CONFIG_MAPPING:
        family = _SAME_ARCHITECTURE[family]
        fields = {name: fields[name] for name in fields if name != "auto_map"}
        read = functools.partial(CONFIG_MAPPING[family].from_dict, fields | {"model_type": family})
    else:
        trust = kwargs.get("trust_remote_code", False)
        read = functools.partial(AutoConfig.from_pretrained, source, trust_remote_code=trust, **hub)
    config = read()
    own = [o for o in kwargs if hasattr(config, o) and o not in ("dtype", "torch_dtype")]
    return read(**{option: kwargs.pop(option) for option in own}) if own else config


def _quantization(name: str, hub: dict[str, Any], config: Any) -> dict[str, Any]:
    """The `FIELDS` that are set."""
    both = config.to_dict(), config.get_text_config(decoder=True).to_dict()
    stated = {field: each[field] for each in both for field in FIELDS if each.get(field)}
    path = cached_file(
        name,
        MODELOPT_FILE,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )
    if not path:
        return stated
    try:
        return with_modelopt(stated, json.loads(Path(path).read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def _forget_quantization(config: Any) -> None:
    for field in ("quantization_config", "compression_config"):
        vars(config).pop(field, None)
    for section in vars(config).values():
        if isinstance(section, PreTrainedConfig):
            _forget_quantization(section)


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
