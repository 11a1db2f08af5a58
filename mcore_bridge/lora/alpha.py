"""The alpha of an adapter, which its tensors do not show and which its files sometimes lack."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcore_bridge.checkpoints.checkpoint import PeftTensors
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import parsing, read_json
from mcore_bridge.formats.run_config import read_run_config

_NEMO_LORA = ("alpha", "dim", "dropout")


def require_alpha(
    alpha: object, origin: object, remedy: str = "Pass the alpha that it was trained with as --lora_alpha."
) -> None:
    """Refuse an alpha that is missing or 0. A default would be a guess, and 0 would give the base model back."""
    if alpha is None or alpha == 0:
        problem = "is not given, and the factors do not show it" if alpha is None else "is 0, so it would do nothing"
        raise BridgeError(f"The LoRA adapter in {origin} has no scale: lora_alpha {problem}. {remedy}")


def with_alpha(saved: PeftTensors, given: Mapping[str, Any]) -> PeftTensors:
    """The adapter with the alpha that the user named, if its config has none."""
    alpha = saved.config.get("lora_alpha")
    if not alpha and "lora_alpha" in given:
        saved = replace(saved, config=saved.config | {"lora_alpha": given["lora_alpha"]})
    require_alpha(saved.config.get("lora_alpha"), saved.origin)
    patterns = saved.config.get("alpha_pattern")
    for pattern, own in patterns.items() if isinstance(patterns, dict) else ():
        if own is None or own == 0:
            raise BridgeError(
                f"The config of {saved.origin} gives {pattern!r} no scale: its alpha_pattern is {own}. Write the "
                "alpha that it was trained with there, or remove the entry if that was lora_alpha."
            )
    return saved


def recorded_by_nemo(weights: Path) -> tuple[dict[str, Any], list[Path]]:
    """The LoRA settings that Megatron-Bridge or NeMo 2 saved with these weights, and the file that has them."""
    context = weights.parent / "context"
    for path in (weights / "run_config.yaml", context / "model.yaml", context / "io.json"):
        if path.is_file() and (lora := _from_io_json(path) if path.suffix == ".json" else _from_yaml(path)):
            # Both take an alpha of None for the rank.
            alpha = lora.get("dim") if lora.get("alpha", 0) is None else lora.get("alpha")
            return {"lora_alpha": alpha, "lora_dropout": lora.get("dropout")}, [path]
    return {}, []


def _from_yaml(path: Path) -> dict[str, Any]:
    table = read_run_config(path)
    with parsing(path, "run config"):
        return dict(table.get("peft") or table.get("model_transform") or {})


def _from_io_json(path: Path) -> dict[str, Any]:
    """The adapter's settings in NeMo's io.json.

    Fiddle's format: a table of objects, each with a list of its attributes, which refer to one another.
    """
    document = read_json(path)

    def attributes(reference: Any) -> dict[str, Any]:
        is_object = isinstance(reference, dict) and reference.get("type") == "ref"
        items = document["objects"][reference["key"]]["items"] if is_object else ()
        return {label.removeprefix("Attr(name='").removesuffix("')"): value for label, value in items}

    with parsing(path, "NeMo context"):
        lora = attributes(attributes(attributes(document.get("root")).get("model")).get("model_transform"))
        return {key: v["value"] if isinstance(v, dict) else v for key, v in lora.items() if key in _NEMO_LORA}
