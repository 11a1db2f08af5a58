"""`ExportArguments`: a conversion's settings. Its fields are the command line's flags."""

import math
import os
import re
from contextlib import nullcontext, suppress
from dataclasses import FrozenInstanceError, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mcore_bridge.architecture.parallel import Parallel
from mcore_bridge.checkpoints import args_file, huggingface
from mcore_bridge.checkpoints.sources import detect_format, find
from mcore_bridge.checkpoints.summary import has_experts
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import folder_of
from mcore_bridge.formats.huggingface.hub import at_revision, is_hub_id, split_revision
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.paths import absolute, path_of, require_path
from mcore_bridge.formats.torch_dist.folders import is_iteration, root_of
from mcore_bridge.mapping.dtypes import parse_float_dtype
from mcore_bridge.sizes import parse_size
from mcore_bridge.storage.urls import is_url
from mcore_bridge.transfer.vacancy import require_vacant

WHAT, HOW, CHECK = "what to convert", "how to write it", "the precision check"
LORA, OTHERS, RECORD = "LoRA", "sources of other trainers", "the run's record"
PARALLEL = "parallel sizes (the files load at any; these go into the printed flags and, under torchrun, the model)"
INHERITED = "inherited from the source's args.json unless given"
RECORDED = "Megatron settings, recorded in the output's args.json"
_OF_A_MEGATRON_OUTPUT = {"dialect": "megatron", "layer_keys": None}


_IDS_OR_PATHS = ("model", "mcore_model", "mcore_adapter", "tokenizer")
_PATHS = ("checkpoint", "strategy_dir", "adapter_config")


def _flag(group: str, text: str = "", default: Any = None) -> Any:
    return field(default=default, metadata={"group": group, "help": text})


@dataclass
class Origins:
    """Where the completed arguments came from, which their fields no longer show."""

    adapters: list[str]
    given: dict[str, Any]  # of the settings that could have been inherited
    source: str = ""
    model: str | None = None  # the field of that name, with its revision
    named_model: str | None = None  # An inherited base model yields to the run's record. A named one does not.
    settings_folder: Path | None = None  # of the first adapter with an args.json
    inherited_from: list[Path] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger.current_or_new)


@dataclass(kw_only=True)
class ExportArguments:
    """The settings of a conversion.

    Checked and completed on construction: afterwards the direction and `output_dir` are set, for good.

    Raises `BridgeError` for a bad setting, and `FileExistsError` for an output that is not empty.
    """

    model: str | None = _flag(
        WHAT, "a Hugging Face folder, safetensors file or hub id; beside another source, only its config and tokenizer"
    )
    mcore_model: str | None = _flag(WHAT, "a Megatron checkpoint: its root or an iteration's folder")
    checkpoint: str | None = _flag(WHAT, "a checkpoint of any other format: ZeRO, MindSpore, a state-dict file")
    revision: str | None = _flag(WHAT, "the branch, tag or commit of the source's hub id, or else of the model's")
    to_mcore: bool = _flag(WHAT, "write a Megatron checkpoint (the default for a Hugging Face source)", False)
    to_hf: bool = _flag(WHAT, "write a Hugging Face folder (the default for any other source)", False)
    skip: list[str] | None = _flag(WHAT, "glob patterns of source tensors to leave out")

    config_from: Literal["model", "run"] = _flag(
        RECORD, "whose settings and tokenizer win where --model and the run's own record differ", "model"
    )
    tokenizer: str | None = _flag(RECORD, "a folder or hub id whose tokenizer the output gets")
    vocab_size: int | None = _flag(RECORD, "how many of the embedding's rows are tokens; the rest is trimmed")
    adapters: list[str] | None = _flag(LORA, "PEFT folders or hub ids, applied in order")
    mcore_adapter: str | None = _flag(LORA, "a Megatron adapter, applied before those")
    merge_lora: bool | None = _flag(LORA, "else the output is the adapter alone; default: true for to_hf only")

    strategy_dir: str | None = _flag(OTHERS, "MindSpore: the strategy files that tell how the ranks were cut")
    file_suffix: str | None = _flag(OTHERS, "MindSpore: the <epoch>_<step> to read; default: the newest")
    fused_layout: Literal["concatenated", "interleaved"] | None = _flag(
        OTHERS, "MindFormers: the row order of fused QKV and gate-up weights"
    )
    adapter_config: str | None = _flag(OTHERS, "the PEFT config of LoRA weights that the checkpoint holds")

    output_dir: str | None = _flag(HOW, "default: <source>-mcore or <source>-hf, beside the source")
    exist_ok: bool = _flag(HOW, "write into a folder that is not empty, replacing an earlier output", False)
    torch_dtype: str | None = _flag(HOW, "float32, float16 or bfloat16; default: each tensor keeps its own")
    quant_method: Literal["fp8", "int4", "mxfp4"] | None = _flag(HOW, "quantise a Hugging Face output for serving")
    max_shard_size: str | int = _flag(HOW, "the largest weight file", "5GB")
    transformer_impl: Literal["transformer_engine", "local"] = _flag(
        HOW, "the layer spec whose key names to write", "transformer_engine"
    )
    layer_keys: Literal["stacked", "numbered"] | None = _flag(
        HOW, "default: what stock Megatron asks for with this model"
    )
    dialect: Literal["megatron", "swift", "megatron-bridge"] = _flag(HOW, "the tool that is to load it", "megatron")
    additional_saved_files: list[str] | None = _flag(HOW, "more files or folders of the source to carry over")
    stop_words: list[str] | None = _flag(HOW, "single tokens to add to the generation config's EOS ids")
    push_to_hub: str | None = _flag(HOW, "a hub repository to upload the output to; a new one is private")
    dry_run: bool = _flag(HOW, "check and plan everything, and write nothing", False)
    via: Literal["files", "model"] = _flag(HOW, "copy bytes, or build the model, fill it and save it", "files")
    threads: int | None = _flag(HOW, "reads and writes under way at once; default: the cores, from 4 to 8")
    max_memory: str | int | None = _flag(HOW, "a budget for each process, such as 2GiB")

    test_convert_precision: bool = _flag(CHECK, "compare the output's logits with the source's", False)
    trust_remote_code: bool = _flag(CHECK, "let transformers run the model's own code", False)
    test_convert_dtype: str = _flag(CHECK, "the dtype that both models run in", "float32")
    messages: str | None = _flag(CHECK, "the conversation to run: a JSON file, or JSON text")
    report: str | None = _flag(CHECK, "an HTML file for the verdict and a plot of the error by layer")

    tensor_model_parallel_size: int = _flag(PARALLEL, default=1)
    pipeline_model_parallel_size: int = _flag(PARALLEL, default=1)
    virtual_pipeline_model_parallel_size: int | None = _flag(PARALLEL)
    context_parallel_size: int = _flag(PARALLEL, default=1)
    expert_model_parallel_size: int = _flag(PARALLEL, default=1)
    expert_tensor_parallel_size: int | None = _flag(PARALLEL, "default: the tensor-parallel size")
    num_layers_in_first_pipeline_stage: int | None = _flag(PARALLEL)
    num_layers_in_last_pipeline_stage: int | None = _flag(PARALLEL)

    tuner_type: str | None = _flag(INHERITED, "how the run trained, such as lora or full")
    target_modules: list[str] | None = _flag(INHERITED, "the modules with LoRA factors")
    target_regex: str | None = _flag(INHERITED, "the same as a regular expression")
    modules_to_save: list[str] | None = _flag(INHERITED, "the modules that were trained whole")
    lora_rank: int | None = _flag(INHERITED, "the rank of the factors")
    lora_alpha: float | None = _flag(INHERITED, "with the rank, it scales the adapter's update")
    lora_dropout: float | None = _flag(INHERITED, "the adapter's dropout in training")
    lora_bias: str | None = _flag(INHERITED, "the biases that were trained: none, all or lora_only")
    lora_dtype: str | None = _flag(INHERITED, "the dtype of the factors in training")
    use_rslora: bool | None = _flag(INHERITED, "scale by alpha over the square root of the rank")
    task_type: str | None = _flag(INHERITED, "causal_lm, or seq_cls or reranker for a model with a head")
    num_labels: int | None = _flag(INHERITED, "the outputs of a classification head")
    problem_type: str | None = _flag(INHERITED, "the loss of that head")

    padding_free: bool = _flag(RECORDED, default=False)
    attention_backend: str = _flag(RECORDED, default="unfused")
    recompute_granularity: Literal["none", "selective", "full"] = _flag(RECORDED, default="none")
    moe_grouped_gemm: bool = _flag(RECORDED, "set for a MoE model", False)
    sequence_parallel: bool = _flag(RECORDED, "set for a MoE model with tensor parallelism", False)
    no_save_optim: bool = _flag(RECORDED, "set unless the output has optimizer state", True)
    no_save_rng: bool = _flag(RECORDED, "always set", True)
    no_load_optim: bool = _flag(RECORDED, "set unless the output has optimizer state", True)
    no_load_rng: bool = _flag(RECORDED, "always set", True)
    finetune: bool = _flag(RECORDED, "set unless the output has optimizer state", True)

    text_only: bool = _flag(WHAT, "write just the language model of a vision-language model, as its own", False)
    optimizer_state: bool = _flag(WHAT, "carry Adam's master weights, moments, step and settings too", False)
    to_deepspeed: bool = _flag(WHAT, "as to_hf, with the optimizer's state as a universal checkpoint", False)
    global_batch_size: int | None = _flag(WHAT, "the run's, for its place in Megatron's schedule, if it is not saved")
    lr: float | None = _flag(WHAT, "the peak of Megatron's schedule, for another trainer's run; default: the run's")
    min_lr: float | None = _flag(WHAT, "the floor of that schedule; default: 0")

    def __post_init__(self) -> None:
        self._normalise()
        self.to_hf, self.optimizer_state = self.to_hf or self.to_deepspeed, self.optimizer_state or self.to_deepspeed
        self.to_hf = self.to_hf or bool(self.quant_method and not self.to_mcore)
        if self.mcore_model and self.checkpoint:
            raise BridgeError("Both mcore_model and checkpoint are given. Choose one source.")
        self._origins = origins = Origins(
            [name for name in (self.mcore_adapter, *(self.adapters or ())) if name],
            {name: getattr(self, name) for name in args_file.INHERITED if getattr(self, name) is not None},
        )
        with origins.ledger.recording():
            self._find_source(origins)
        self._choose_output(origins)
        self.merge_lora = self.to_hf if self.merge_lora is None else self.merge_lora
        for name, default in _OF_A_MEGATRON_OUTPUT.items():
            if self.to_hf and getattr(self, name) != default:
                raise BridgeError(f"{name} shapes a Megatron output, and this one is Hugging Face. Leave it out.")
        if self.via == "model" and self.max_memory is not None:
            raise BridgeError("max_memory cannot hold with --via model, which builds the model. Leave one out.")
        if self.quant_method and (
            self.to_mcore or not self.merge_lora or self.via == "model" or self.test_convert_precision
        ):
            raise BridgeError(
                "quant_method is for a whole Hugging Face model, written from files. Its rounding would fail the "
                "precision check, so check the conversion without it."
            )
        self._check_optimizer_state()
        self.no_save_rng = self.no_load_rng = True
        self.no_save_optim = self.no_load_optim = self.finetune = not (self.optimizer_state and self.to_mcore)
        with origins.ledger.recording():
            is_moe = has_experts(origins.source, origins.named_model)
        if is_moe:
            self.moe_grouped_gemm = True
            self.sequence_parallel |= self.tensor_model_parallel_size > 1
        self._complete = True

    def __setattr__(self, name: str, value: Any) -> None:
        if "_complete" in vars(self):  # Other settings were derived from this one.
            raise FrozenInstanceError(f"{name} cannot be changed after construction. Make new ExportArguments.")
        super().__setattr__(name, value)

    def _check_optimizer_state(self) -> None:
        if (size := self.global_batch_size) is not None and not self.optimizer_state:
            raise BridgeError("--global_batch_size belongs to --optimizer_state. Add that, or leave it out.")
        if size is not None and size <= 0:
            raise BridgeError(f"--global_batch_size is {size}, but it must be positive.")
        for flag, rate in (("--lr", self.lr), ("--min_lr", self.min_lr)):
            if rate is not None and not (self.optimizer_state and self.to_mcore):
                raise BridgeError(f"{flag} belongs to --optimizer_state with --to_mcore. Give both, or leave it out.")
            if rate is not None and not 0 <= rate < math.inf:
                raise BridgeError(f"{flag} is {rate}, but it must be finite, and 0 or more.")
        others = {"--via model": self.via == "model", "--text_only": self.text_only}
        others["--quant_method"] = bool(self.quant_method)
        others["--dialect megatron-bridge"] = self.dialect == "megatron-bridge"
        for flag in (flag for flag, is_set in others.items() if is_set and self.optimizer_state):
            raise BridgeError(f"{flag} cannot carry optimizer state. Leave it out, or --optimizer_state.")

    def _normalise(self) -> None:
        adapters = [self.adapters] if isinstance(self.adapters, str | os.PathLike) else self.adapters
        for name in (*_PATHS, *_IDS_OR_PATHS, "output_dir", "report", "adapters"):
            for value in (adapters or ()) if name == "adapters" else [getattr(self, name)]:
                if value is not None:
                    require_path(value, name)
        for name in (*_PATHS, "report"):
            if value := getattr(self, name):
                setattr(self, name, str(absolute(value, to_be_made=name == "report")))
        for name in _IDS_OR_PATHS:
            if value := getattr(self, name):
                setattr(self, name, _id_or_path(value))
        self.adapters = adapters and list(map(_id_or_path, adapters))
        if self.vocab_size is not None and self.vocab_size < 1:
            raise BridgeError(f"vocab_size is {self.vocab_size}, but it must be at least 1.")
        if (self.report or self.messages is not None) and not self.test_convert_precision:
            raise BridgeError("report and messages belong to the precision check. Add --test_convert_precision.")
        if self.push_to_hub is not None and not re.fullmatch(r"[\w.-]+/[\w.-]+", self.push_to_hub):
            raise BridgeError(f"push_to_hub is {self.push_to_hub!r}; give the repository, as owner/name.")
        if self.max_memory is not None:
            parse_size(self.max_memory, "max_memory")
        if self.torch_dtype is not None:
            keep = self.torch_dtype == "auto"
            self.torch_dtype = None if keep else parse_float_dtype(self.torch_dtype, "torch_dtype").name
        self.test_convert_dtype = parse_float_dtype(self.test_convert_dtype, "test_convert_dtype").name
        if self.threads is not None and self.threads < 1:
            raise BridgeError(f"threads is {self.threads}, but it must be at least 1.")
        parse_size(self.max_shard_size, "max_shard_size")
        Parallel.from_options(vars(self))
        for option in fields(self):
            choices, value = choices_of(option.type), getattr(self, option.name)
            if isinstance(value, str | os.PathLike) and option.type == list[str] | None:
                setattr(self, option.name, [os.fspath(value)])
            if choices and value not in (*choices, option.default):
                raise BridgeError(f"{option.name} is {value!r}; choose {' or '.join(choices)}.")

    def _find_source(self, origins: Origins) -> None:
        is_named = self.model is not None
        trained_on = self._inherit_from_adapters(origins) if origins.adapters else None
        of_source = self.mcore_model is not None and is_hub_id(self.mcore_model)
        if self.revision is not None and not (of_source or (self.model and is_hub_id(self.model))):
            raise BridgeError("revision is for a model on the hub, and none is named. Leave it out.")
        origins.model = self.model and _at_the_right_revision(
            self.model, None if of_source else self.revision, trained_on
        )
        origins.source = at_revision(self.mcore_model or "", self.revision) or self.checkpoint or origins.model or ""
        if not origins.source:
            raise BridgeError("Nothing to convert. Give --model (Hugging Face) or --mcore_model (Megatron).")
        origins.named_model = origins.model if is_named and (self.mcore_model or self.checkpoint) else None
        of_megatron = self.mcore_adapter or (origins.settings_folder and is_iteration(origins.settings_folder))
        self._choose_direction(origins.source, origins.source == origins.model and not of_megatron)
        if os.path.exists(origins.source) or (is_url(origins.source) and path_of(origins.source).exists()):
            self._inherit(_save_in(origins.source), origins)

    def _choose_direction(self, source: str, plain: bool) -> None:
        if self.to_mcore and self.to_hf:
            raise BridgeError("Both to_mcore and to_hf are set. Choose one direction.")
        if not (self.to_mcore or self.to_hf):
            try:
                self.to_mcore = plain and bool(self.adapters or detect_format(source) == huggingface.FORMAT)
            except BridgeError as error:
                if not is_hub_id(source):
                    raise BridgeError(
                        f"Neither to_mcore nor to_hf is set, and the source does not tell: {error}"
                    ) from None
                self.to_mcore = True  # The conversion tells why the hub cannot be read.
            self.to_hf = not self.to_mcore

    def _inherit(self, checkpoint: Path, origins: Origins) -> None:
        origins.inherited_from += filter(None, [args_file.path_for(checkpoint)])
        for name, value in args_file.inheritable(checkpoint).items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def _inherit_from_adapters(self, origins: Origins) -> str | None:
        """Take the settings of the adapters' args.json.

        Before the base model's settings, so that the adapter's win. Returns the base that they name.
        """
        from mcore_bridge.lora.bases import base_of  # A plain copy is spared these imports.
        from mcore_bridge.lora.sources import adapter_folder

        has_base = self.model or self.mcore_model or self.checkpoint
        folders = [adapter_folder(name, weights=False) for name in origins.adapters]
        origins.settings_folder = next((folder for folder in folders if args_file.path_for(folder)), None)
        if origins.settings_folder:
            self._inherit(origins.settings_folder, origins)
        with suppress(BridgeError) if has_base else nullcontext():
            mcore_model, model = base_of(origins.settings_folder or folders[0])
            if not has_base:
                self.mcore_model, self.model = mcore_model, model and split_revision(model)[0]
            return model
        return None

    def _choose_output(self, origins: Origins) -> None:
        name = origins.adapters[-1] if origins.adapters else origins.source
        source = absolute(split_revision(name)[0].rpartition("/")[2] if is_hub_id(name) else name)
        if self.output_dir is None and is_url(source) and not source.name:
            raise BridgeError(f"{source} is a whole bucket, so the output has no place beside it. Name the output.")
        if self.output_dir is None:
            name = source.stem if source.is_file() else source.name
            output = source.with_name(f"{name}-{'mcore' if self.to_mcore else 'hf'}")
        else:
            output = absolute(self.output_dir, to_be_made=True)
        self.output_dir = str(output)
        require_vacant(output, self.exist_ok)
        inputs = [
            path_of(name)
            for name in (origins.source, origins.named_model, *origins.adapters)
            if name and not is_hub_id(name)
        ]
        for path in inputs:
            folder = folder_of(path)
            if output.resolve() in (folder.resolve(), root_of(folder).resolve()):
                raise BridgeError(f"{output} holds the input {path}, which is never written to. Choose another output.")


def _at_the_right_revision(model: str, revision: str | None, trained_on: str | None) -> str:
    """The model at the revision that was named, or else at that which an adapter says it was trained on."""
    repo_id, named = split_revision(at_revision(model, revision))
    base, recorded = split_revision(trained_on or "")
    return at_revision(repo_id, named or (recorded if base == repo_id else None))


def _save_in(source: str) -> Path:
    with suppress(BridgeError):  # The conversion reports it.
        return find(source, weights=False).path
    return path_of(source)


def _id_or_path(name: str | os.PathLike[str]) -> str:
    return name if isinstance(name, str) and is_hub_id(name) else str(absolute(name))


def choices_of(annotation: Any) -> tuple[str, ...]:
    """The values of a `Literal`, also of an optional one."""
    literal = next((kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal), None)
    return get_args(literal)
