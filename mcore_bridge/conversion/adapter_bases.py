"""What to tell where a job uses, or its output names, other weights than an adapter was trained on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mcore_bridge.checkpoints import args_file
from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.conversion.request import Reading, Request
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.hub import is_hub_id
from mcore_bridge.formats.paths import absolute
from mcore_bridge.formats.torch_dist import folders
from mcore_bridge.lora.bases import MegatronBase
from mcore_bridge.lora.sources import SavedAdapter

# What the converters of Megatron-LM, Megatron-Bridge, ms-swift and this package call their one save.
_OF_A_CONVERTER = (folders.RELEASE, folders.iteration_name(0), folders.iteration_name(1))


def require_present(reading: Reading, adapters: Sequence[SavedAdapter]) -> None:
    """Refuse a base that only an adapter names, and that this machine lacks."""
    if is_hub_id(reading.source) or reading.base_is_named or absolute(reading.source).exists():
        return
    if reading.source_is_model:
        raise BridgeError(f"The adapter was trained on {reading.source}, which is gone. Pass it with --model.")
    for base, _ in _megatron_bases(adapters):
        if base.is_at(reading.source):
            raise BridgeError(
                f"The adapter was trained on {base.name} ({base.origin}), which is gone. Pass its new place with "
                "--mcore_model, or a Hugging Face model of the same weights with --model."
            )


def tell(request: Request, adapters: Sequence[SavedAdapter], account: Account) -> None:
    reading, writing = request.reading, request.writing
    for base, adapter in _megatron_bases(adapters):
        # Where the adapter has a sample of its base, a merge compares the weights themselves.
        if base.is_at(reading.model) or (writing.merges and args_file.BASE_SAMPLE in args_file.read(adapter)):
            continue
        save = base.save
        told = account.notes if save and save.name in _OF_A_CONVERTER else account.warnings
        if writing.target == "huggingface" and not writing.merges:
            told.append(
                f"The adapter was trained on {base.name}, but the output names {reading.model or 'no model'} as its "
                "base. If their weights differ, convert that checkpoint too, and load the adapter onto the result."
            )
        elif reading.source_is_model:
            told.append(
                f"The adapter was trained on {base.name}, but the weights of {reading.source} are used. If they "
                "differ, pass that checkpoint with --mcore_model."
            )
        elif save and base.is_at(reading.source) and _has_moved_on(base, save, adapter):
            account.warnings.append(
                f"{save} is used as the base, but it is newer than the adapter. If the adapter was trained on an "
                f"earlier save in {base.name}, pass that folder with --mcore_model."
            )


def _megatron_bases(adapters: Sequence[SavedAdapter]) -> Iterator[tuple[MegatronBase, Path]]:
    """The checkpoints that the adapters were trained on, each with the adapter's folder."""
    for adapter in adapters:
        if adapter.folder and (base := MegatronBase.named_in(adapter.record)):
            yield base, adapter.folder


def _has_moved_on(base: MegatronBase, save: Path, adapter: Path) -> bool:
    """A run's root stands for its newest save, which need not be the one that the adapter started from."""
    was_chosen = not base.is_at(str(save)) and len(folders.iterations(save.parent)) > 1
    return was_chosen and _last_written(save) > _last_written(adapter)


def _last_written(folder: Path) -> float:
    return max((path.lstat().st_mtime for path in folder.iterdir()), default=0.0)
