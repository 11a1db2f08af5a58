"""The known families, and the model that a config describes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

from mcore_bridge import families
from mcore_bridge.architecture.config import Config, SettingError
from mcore_bridge.architecture.definition import Architecture, Dialect
from mcore_bridge.architecture.dialects import Respelling, respellings_for
from mcore_bridge.architecture.family import Family
from mcore_bridge.errors import BridgeError
from mcore_bridge.mapping.rules import Rule

ENTRY_POINT = "mcore_bridge.families"

# The families whose config may be rebuilt from Megatron's args. The first that fits is taken, so the plainest lead.
_REBUILT = (
    *("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "qwen2_moe", "deepseek_v2", "deepseek_v3"),
    *("glm4_moe", "gpt_oss", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
)
# Published models whose real weights passed the logits check.
_CHECKED_ON = {
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granitemoe": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "gpt2": "openai-community/gpt2",
    "idefics3": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def _built_in() -> dict[str, type[Family]]:
    """Each class in `families` that has a model_type of its own, so that a new family is its file and no more."""
    modules = (import_module(f"{families.__name__}.{file.name}") for file in iter_modules(families.__path__))
    classes = (value for module in modules for value in vars(module).values() if isinstance(value, type))
    found = {kind.model_type: kind for kind in classes if issubclass(kind, Family) and "model_type" in vars(kind)}
    return dict(sorted(found.items()))


_BUILT_IN = _built_in()
FAMILIES: dict[str, Family] = {model_type: family() for model_type, family in _BUILT_IN.items()}

FamilyClass = TypeVar("FamilyClass", bound=type[Family])


def register_family(family: FamilyClass) -> FamilyClass:
    """Add a subclass of `Family`, in the place of any other with its `model_type`. It serves as a decorator."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise BridgeError(f"{family!r} cannot be registered as a family. Pass a subclass of Family.")
    for name in ("model_type", "model_class"):
        if not isinstance(getattr(family, name, None), str):
            raise BridgeError(f"{family.__qualname__} cannot be registered as a family. Set its {name}.")
    FAMILIES[family.model_type] = family()
    return family


def all_families() -> dict[str, Family]:
    """Every family, with those that installed packages add."""
    _register_installed()
    return FAMILIES


def how_checked(family: Family) -> str:
    if type(family) not in _BUILT_IN.values():
        return "not checked: from a plugin"
    if family.own_code:
        return "random weights, against its published description"
    if family.runs_as:
        return f"random weights, as {family.runs_as}"
    return f"real weights ({model})" if (model := _CHECKED_ON.get(family.model_type)) else "random weights"


@cache
def _register_installed() -> None:
    """Register the families of installed plugins.

    Not before it is needed, so that no plugin can slow or break a built-in family.
    """
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT):
        if entry.name in FAMILIES:
            continue
        try:
            family = register_family(entry.load())
        except Exception as error:
            raise BridgeError(
                f"The entry point {entry.name} = {entry.value} in {ENTRY_POINT} gives no family: {error} "
                "Repair or uninstall its package."
            ) from error
        if family.model_type != entry.name:
            raise BridgeError(f"The entry point {entry.name} in {ENTRY_POINT} must be named {family.model_type}.")


@dataclass(frozen=True)
class Model:
    family: Family
    arch: Architecture
    respellings: tuple[Respelling, ...] = ()

    @classmethod
    def from_config(cls, config: Config) -> "Model":
        model_type = config.get("model_type")
        if not isinstance(model_type, str) or (model_type not in FAMILIES and model_type not in all_families()):
            from difflib import get_close_matches

            near = get_close_matches(str(model_type).lower()[:100], FAMILIES, 4, 0.5)
            nearest = f"The nearest by name: {', '.join(near)}. " if near else ""
            raise BridgeError(
                f"{config.origin}: model_type {model_type!r} is not supported. {nearest}"
                "`mcore-bridge families` lists all, and register_family adds your own."
            )
        family = FAMILIES[model_type].for_config(config)
        return cls(family, family.architecture(config))

    @classmethod
    def for_any_job(cls, values: Mapping[str, Any], origin: str) -> "Model":
        """The model of a config, for a job with or without a Megatron side.

        Settings that only Megatron lacks are left for `Architecture.require_megatron` to refuse.
        """
        try:
            return cls.from_config(Config(values, origin))
        except SettingError as error:
            refusal = error
        deferred: dict[str, Any] = {}
        try:
            model = cls.from_config(Config(values, origin, deferred=deferred))
        except BridgeError:
            raise
        except Exception:  # A user's family may rely on a value that it has required.
            raise refusal from None
        return cls(model.family, replace(model.arch, deferred=deferred, refusal=str(refusal)))

    def in_dialect(self, dialect: Dialect) -> "Model":
        """The same model with the keys and the rows that a tool gives it."""
        return self.spelled(respellings_for(dialect, self.family.model_type), swift_rows=dialect == "swift")

    def spelled(self, respellings: tuple[Respelling, ...], swift_rows: bool) -> "Model":
        """The same model under other keys. Only the delta net and gated attention have two orders of rows."""
        rows: Dialect = "swift" if swift_rows and self.arch.delta_net else "megatron"
        same = (rows, respellings) == (self.arch.dialect, self.respellings)
        return self if same else Model(self.family, replace(self.arch, dialect=rows), respellings)

    @property
    def one_spelling_of_experts(self) -> bool:
        """Whether its files and its modules agree on them, as they do wherever experts have biases."""
        return self.family.experts_as_stored or bool(self.arch.moe and self.arch.moe.biased)

    @cached_property
    def rules(self) -> list[Rule]:
        rules = list(self.family.rules(self.arch))
        for respelling in self.respellings:
            rules = [respelling.apply(self.arch, rule) for rule in rules]
            rules += respelling.more(self.arch, rules[0].key_prefix)
        return rules


def _built_in_first() -> Iterator[Family]:
    """The families that a rebuilt config may name. Plugins are loaded only if no built-in one would do."""
    yield from (FAMILIES[model_type] for model_type in _REBUILT)
    yield from (family for family in all_families().values() if type(family) not in _BUILT_IN.values())


def plainest_config(arch: Architecture, origin: str, model_type: str | None = None) -> dict[str, Any]:
    """The `config.json` of the plainest family that computes exactly this architecture, or of the one named."""
    misses = {}
    for family in [FAMILIES[model_type]] if model_type else _built_in_first():
        if model_type or (family.stock and type(family).write is not Family.write):
            config = family.write(arch)
            try:
                misses[family.model_type] = arch.differences(family.architecture(Config(config, origin)))
            except BridgeError:
                if model_type:
                    raise
                continue
            if not misses[family.model_type]:
                return config
    nearest = min(misses, key=lambda model_type: len(misses[model_type]))
    settings = ", ".join(f"{name} = {ours}" for name, (ours, _) in misses[nearest].items())
    raise BridgeError(
        f"{origin} describe a model that no supported family computes: the nearest, {nearest}, cannot have "
        f"{settings}. If a Hugging Face model was its start, name that with --model."
    )
