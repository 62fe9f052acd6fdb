"""The quantiser through which `from_pretrained` loads a published checkpoint for `load_model`."""

from __future__ import annotations

import logging
import re
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import register_quantization_config, register_quantizer

from gemm_dispatch.integrations.transformers import assembly, checkpoint, packed
from gemm_dispatch.integrations.transformers.adapted import foreign_experts
from gemm_dispatch.integrations.transformers.placement import Placement
from gemm_dispatch.integrations.transformers.pretrained import Config, Loader
from gemm_dispatch.quant.config import QuantizationConfig, WeightFormat

METHOD = "gemm_dispatch_published"
_TICKET = re.compile(r"#(\d+)#")
_log = logging.getLogger("gemm_dispatch")


class Request(Config):
    """`stated` has the config's `FIELDS`, and `wanted` any format for plain experts.
    `input_format` and `key_mapping` are `load_model`'s."""


class Importer(Loader):
    """Takes the quantised matrices out of transformers' hands, and leaves it all the rest."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        self._device_map = kwargs.get("device_map")  # it calls again once it has worked one out

    def _prepare(self, model: Any, files: list[str]) -> None:
        request: Any = self.quantization_config
        wanted = request.wanted and WeightFormat(*request.wanted)
        layers, foreign = packed.experts_in(model), foreign_experts(model)
        if foreign or not layers:
            cause = f"cannot run its {foreign}" if foreign else "finds no routed experts in it"
            raise ValueError(f"gemm_dispatch does not load {type(model).__name__}: it {cause}")
        self._assemblies: list[assembly.Assembly] = []
        if not files[0].endswith(".safetensors"):
            if wanted or request.stated or request.input_format:
                raise ValueError(f"quantised weights are read from safetensors, not {files[0]}")
            return

        self._headers = checkpoint.read_headers(files)
        conversions = get_model_conversion_mapping(model, request.key_mapping)
        placement = Placement(model, conversions, QuantizationConfig(request.stated))
        for matrix in checkpoint.matrices_in(self._headers):
            placement.add(matrix, self._headers[matrix.keys["values"]].shape)
        are_quantized: set[bool] = set()
        for path, experts in layers.items():
            if not (layer := placement.layers.get(path)):
                if wanted:
                    raise ValueError(
                        f"found no weights for {path} that can be quantised as they load"
                    )
                continue  # transformers has its own way with them, or will miss them
            assembly.require_whole(experts, path, layer, self._headers)
            if request.input_format is not None:
                layer.take_inputs(request.input_format)
            kinds = {matrix.is_quantized for matrix in layer.every_matrix}
            are_quantized |= kinds
            if wanted or True in kinds or not layer.is_known:
                self._assemblies.append(assembly.Experts(experts, path, layer, wanted))
        if wanted and False not in are_quantized:
            raise ValueError("format is for plain experts, and these are quantised already")
        if request.input_format is not None and not (wanted or True in are_quantized):
            raise ValueError("input_format needs a format, or experts that are quantised")

        others = [assembly.Dense(model, *each) for each in placement.others.items()]
        self._assemblies += others
        for matrix in (matrix for other in others for matrix in other.matrices):
            matrix.require_parts()
        formats = {m.format for each in self._assemblies for m in each.matrices if m.format}
        for remark in sorted({format.remark or "" for format in formats} - {""}):
            _log.warning("gemm_dispatch: %s", remark)
        if keys := [other.key for other in others if not other.is_packed]:
            said = (
                "gemm_dispatch: dequantising %d weight(s) that are no plain linear layer's, as %s"
            )
            _log.warning(said, len(keys), keys[0])

    def update_weight_conversions(self, weight_conversions: list[Any], *model: object) -> list[Any]:
        tickets = {
            key: f"#{number}#"
            for number, each in enumerate(self._assemblies)
            for matrix in each.matrices
            for role, key in matrix.keys.items()
            if role != "bias" or not each.leaves_bias
        }
        return [_Claim(tickets), _Assemble(self), *weight_conversions]

    def key_of(self, number: int) -> str:
        return self._assemblies[number].key

    def load(self, key: str) -> dict[str, Tensor]:
        device = get_device(self._device_map or {"": "cpu"}, key, valid_torch_device=True)
        chosen = next(each for each in self._assemblies if each.key == key)
        with checkpoint.reading(self._headers) as read:
            parameters = chosen.load(read, device)
        path = key[: key.rfind(".") + 1]
        return {path + name: tensor for name, tensor in parameters.items()}


class _Claim(WeightRenaming):
    """Swaps a key for its assembly's number, which the model's own renamings then leave alone."""

    def __init__(self, tickets: dict[str, str]) -> None:
        super().__init__("#", "#")
        self._tickets = tickets

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self._tickets.get(source_key, source_key), None


class _Assemble(WeightConverter):
    """transformers calls it once for each assembly, and then places or offloads what it gives."""

    def __init__(self, importer: Importer) -> None:
        super().__init__("#", "#", [None])  # type: ignore[list-item]
        self._importer = importer

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        ticket = _TICKET.search(source_key)
        return (self._importer.key_of(int(ticket[1])), "#") if ticket else (source_key, None)

    def __deepcopy__(self, memo: object) -> _Assemble:
        return self

    def add_tensor(self, *args: object) -> None:
        """Drops its reader of the tensor, which would cast it and load all experts at once."""

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return self._importer.load(layer_name)


register_quantization_config(METHOD)(Request)
register_quantizer(METHOD)(Importer)
