"""Names the parameters of an optimizer that only numbered them. Their order is transformers' own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mcore_bridge.checkpoints.checkpoint import Description
from mcore_bridge.errors import BridgeError, first_line
from mcore_bridge.mapping.boxes import Shape
from mcore_bridge.optimizer.values import WEIGHTS_ALONE


def names_by_number(
    description: Description, groups: Sequence[Sequence[int]], shapes: Mapping[int, Shape], origin: Path
) -> dict[int, str]:
    """The groups must be the Trainer's two, or one of all parameters. Any other choice leaves the names open."""
    parameters, decayed = _parameters(description, origin)
    split = [[name for name in parameters if (name in decayed) == wanted] for wanted in (True, False)]
    for named in (split, [list(parameters)]):
        if [len(group) for group in named] == [len(group) for group in groups]:
            names = {n: name for pair in zip(groups, named, strict=True) for n, name in zip(*pair, strict=True)}
            if all(parameters[names[number]] == shape for number, shape in shapes.items()):
                return names
    raise BridgeError(
        f"{origin} numbers {' + '.join(str(len(group)) for group in groups)} parameters and names none, and they "
        f"are not this model's {len(parameters)} as the installed transformers orders them. Some were frozen, or the "
        f"run had other groups or another version of transformers. {WEIGHTS_ALONE}"
    )


def _parameters(description: Description, origin: Path) -> tuple[dict[str, Shape], set[str]]:
    """Each one's shape, in order, and those that the Trainer decays."""
    try:
        import torch
        import transformers

        config = transformers.AutoConfig.for_model(**description.config)
        kind = getattr(transformers, (config.architectures or [description.model.family.model_class])[0])
        with torch.device("meta"):
            model = kind._from_config(config)
        decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    except (ImportError, AttributeError, ValueError) as error:
        raise BridgeError(
            f"{origin} only numbers its parameters, and transformers cannot build this model to tell their order "
            f"({first_line(error)}). {WEIGHTS_ALONE}"
        ) from error
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}, set(decayed)
