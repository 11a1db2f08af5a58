"""Merges MindSpore's rank files under their own names, into the files that `unified_safetensors` writes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Account
from mcore_bridge.checkpoints.mindspore_ranks import Merged, merge_ranks
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.files import json_bytes
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.mindspore import folders
from mcore_bridge.formats.mindspore.strategy import Strategy, read_strategy
from mcore_bridge.formats.output import Output, OutputFile, pack
from mcore_bridge.mapping.store import total_bytes
from mcore_bridge.transfer.delivery import Delivery
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.transfer.threads import default_threads

MERGED_STRATEGY = "merge_strategy/merge_strategy.ckpt"
PART_BYTES = 3 << 30


@dataclass(frozen=True, kw_only=True)
class UnifyArguments:
    mindspore_ckpt_dir: Path
    src_strategy_dirs: Path
    output_dir: Path
    file_suffix: str = "1_1"
    format: str = "safetensors"  # of the rank files
    has_redundancy: bool = True
    filter_out_param_prefix: Sequence[str] = ()
    max_process_num: int = 64


@dataclass(kw_only=True)
class UnifyResult:
    output_dir: str
    ranks: int
    tensors: int
    bytes: int
    files: list[str]
    seconds: dict[str, float]  # of each stage
    skipped: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def unify(args: UnifyArguments, progress: Progress, log: Callable[[str], object]) -> UnifyResult:
    """Join the ranks' slices into whole tensors. `log` is told each stage's time as it ends."""
    folders.parse_suffix(args.file_suffix)
    if args.max_process_num < 1:
        raise BridgeError(f"max_process_num is {args.max_process_num}, but it must be at least 1.")
    seconds: dict[str, float] = {}

    @contextmanager
    def stage(label: str) -> Iterator[None]:
        progress.begin(label)
        started = time.monotonic()
        yield
        seconds[label] = time.monotonic() - started
        log(f"{label}: {seconds[label]:.2f} s")

    def reason_to_skip(name: str) -> str | None:
        if any(prefix and name.startswith(prefix) for prefix in args.filter_out_param_prefix):
            return "matched by --filter_out_param_prefix"
        return "gradients that each rank accumulated" if name.startswith("accu_grads") else None

    account, inputs = Account(), Ledger()
    with stage("Merging the strategies"), inputs.recording():
        strategy = read_strategy(args.src_strategy_dirs)
    with stage("Reading the ranks' headers"), inputs.recording():
        files = folders.rank_files(args.mindspore_ckpt_dir, args.file_suffix, [f".{args.format}"])
        merged = merge_ranks(files, strategy, reason_to_skip, account)
        output = _lay_out(merged, strategy, account)
    if merged.redundant not in (None, args.has_redundancy):
        account.notes.append(f"The ranks were saved with{'' if merged.redundant else 'out'} redundancy, and read so.")
    folder = args.output_dir / f"{args.file_suffix}_ckpt_convert"
    with stage("Writing the unified weights"), inputs.reading():
        threads = min(args.max_process_num, default_threads())
        options = {"strategy": str(strategy.path), "filter_out_param_prefix": list(args.filter_out_param_prefix)}
        provenance = {"source": str(args.mindspore_ckpt_dir), "source_format": "mindspore", "options": options}
        delivery = Delivery(folder, provenance, inputs, exist_ok=True, progress=progress)
        delivery.write(output, lambda writer: writer.write(merged.weights, threads), threads)
    account.notes += delivery.replacement.notes(folder)
    account.warnings += delivery.warnings
    return UnifyResult(
        output_dir=str(folder),
        ranks=len(files),
        tensors=len(merged.weights.tensors),
        bytes=total_bytes(merged.weights.tensors),
        files=[file.name for file in output.all_files],
        seconds=seconds,
        **vars(account),
    )


def _lay_out(merged: Merged, strategy: Strategy, account: Account) -> Output:
    tensors, unlisted = merged.weights.tensors, set(merged.unlisted)
    # MindSpore would leave a weight without a layout among the counters, where no model looks for it.
    counters = {name: tensors[name] for name in merged.unlisted if "." not in name}
    weights = {name: info for name, info in sorted(tensors.items()) if name not in counters}
    if not weights:
        raise BridgeError("No weight is left to merge. Check --filter_out_param_prefix.")
    if whole := [name for name in weights if name in unlisted]:
        account.notes.append(f"The strategy has no layout for {some_of(whole)}, so one rank's copy was taken as whole.")
    files = [
        OutputFile.holding(MERGED_STRATEGY, strategy.merged()),
        safetensors.lay_out(f"{folders.UNIFIED}/{folders.HYPER_PARAMETERS}", counters, {"format": "ms"}),
    ]
    weight_map: dict[str, str] = {}
    for number, names in enumerate(pack(((name, info.nbytes) for name, info in weights.items()), PART_BYTES)):
        part, metadata = f"part{number}.safetensors", {"format": "ms", "remove_redundancy": "False"}
        files.append(safetensors.lay_out(f"{folders.UNIFIED}/{part}", {n: weights[n] for n in names}, metadata))
        weight_map |= dict.fromkeys(names, part)
    index = json_bytes({"metadata": {"total_size": total_bytes(weights)}, "weight_map": weight_map})
    marker = OutputFile.holding(f"{folders.UNIFIED}/{folders.NAME_MAP}", index)
    return Output(files, [marker], replaces=[f"{folders.UNIFIED}/part[0-9]*.safetensors"])
