"""The flags that a tuning starts from, and how a model and its rows change them.

The "recipe" is that set of trainer flags, read from a YAML file. `given` is the user's own flags.
"""

import math
from pathlib import Path
from typing import Any

from megatron_opdv.config.parser import merge_flags, read_config_file
from megatron_opdv.config.registry import CHOICES, load_choices, require_known_choices
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.errors import UserError
from megatron_opdv.models.families.registry import family_of
from megatron_opdv.models.hub import HfModel, find_model, load_prompt_builder
from megatron_opdv.training.planning.footprint import parameter_count

type Flags = dict[str, Any]  # the trainer's, by name with underscores

RECIPE_FILE = Path(__file__).with_name("recipe.yaml")
ADAPTER_RANK = 16
JSON_METHOD = "json-kd"

_OTHER_METHODS_FILE = Path(__file__).parents[1] / "bench" / "methods.yaml"
_OTHER_METHODS_ROLLOUTS = 4
_JSON_RESPONSE_LENGTH = 1024  # lets a long template pass the checks, before the length is chosen
_ADAPTER_LR = 5e-4
_LARGE_MODEL = 10**9  # parameters. The recipe's rates would be far too high for all the weights of one.
_LARGE_MODEL_ADAPTER_LR = 1e-4
_MAX_STEPS_ON_GPU = 1000
_MAX_STEPS_ON_CPU = 160


def starting_flags(given: Flags) -> Flags:
    """Return the recipe for the method and the model that `given` names, without merging `given` into it.

    The pixel limit is dropped if the model's processor cannot keep to it. A model of over a billion
    parameters, or one in 4 bits, gets adapters, and any run with adapters gets a learning rate for them.
    """
    recipe = _recipe_for_method(given)
    model = find_model(given.get("hf_model") or recipe["hf_model"])
    if not _takes_limits(model, recipe):
        del recipe["max_pixels"]
    if "lora_rank" in given or "lora_init" in given:
        recipe["lr"] = _ADAPTER_LR
    elif _is_large(model) or given.get("load_in_4bit"):
        recipe |= adapter_flags(model)
    return recipe


def adapter_flags(model: HfModel) -> Flags:
    """Return the flags with which this model trains adapters, where the user has not asked for them."""
    return {"lora_rank": ADAPTER_RANK, "lr": _LARGE_MODEL_ADAPTER_LR if _is_large(model) else _ADAPTER_LR}


def steps_for(rows: int, steps: int, batch_size: int, on_gpu: bool) -> int:
    """Return the recipe's `steps`; or where they would draw under half of the rows, about one pass.

    That one pass over the `rows` training rows is capped, lower on a CPU, but is never fewer than `steps`.
    """
    if rows <= 2 * steps * batch_size:
        return steps
    limit = _MAX_STEPS_ON_GPU if on_gpu else _MAX_STEPS_ON_CPU
    return max(steps, min(math.ceil(rows / batch_size), limit))


def _recipe_for_method(given: Flags) -> Flags:
    """Return the flags of recipe.yaml, for the methods under which the teacher writes the response.

    The default is the recipe's own method, or json-kd if there is a --json-template. Any other method gets
    the flags of bench/methods.yaml, with which `opdv bench methods` compares methods. The user's plug-ins are
    loaded first, as one may define it. Raises UserError if it is unknown.
    """
    recipe = read_config_file(RECIPE_FILE)
    name = given.get("method", JSON_METHOD if "json_template" in given else recipe["method"])
    load_choices([Path(path).expanduser() for path in given.get("plugin", ())])
    require_known_choices({"method": name})
    method = CHOICES["method"][name]
    if not method.teacher_responds:
        recipe = read_config_file(_OTHER_METHODS_FILE)
        if method.samples:
            recipe["rollouts_per_prompt"] = _OTHER_METHODS_ROLLOUTS
    if name == JSON_METHOD:
        recipe["max_response_length"] = _JSON_RESPONSE_LENGTH
    return merge_flags(recipe, {"method": name})


def _takes_limits(model: HfModel, recipe: Flags) -> bool:
    """Whether the model's processor can keep to the recipe's pixel limit. Some have one size only."""
    load_prompt_builder(model.folder)  # any fault other than the limit's is raised here
    try:
        load_prompt_builder(model.folder, ImageLimits.of(recipe))
    except UserError:
        return False
    return True


def _is_large(model: HfModel) -> bool:
    return parameter_count(family_of(model.config)) > _LARGE_MODEL
