"""PEFT adapter folders: read as factors for one row, attached to a whole model, or written."""

import math
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lab.errors import InputError, first_line
from lab.files.lora_options import DENSE_OPTIONS, PLAIN_OPTIONS, alters_base
from lab.files.weight_names import is_used_for_text
from lab.hooks.checkpoints.adapter_names import PREFIX, rename_for
from lab.hooks.checkpoints.adapter_tokens import TOKENIZER_FILES, resized_for
from lab.hooks.engine.rows import Factors
from lab.hooks.introspection.anatomy import Anatomy, Projection, check_acts_on_weights

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
# These moved part of the base into the factors, by a calibration set or a random SVD that the adapter does not hold.
_UNREPEATABLE_STARTS = ("corda", "astra", "lora_ga", "pissa_niter")
# When PEFT saves the embedding layers whole, it writes these tensors a second time, under names that it never reads.
_SECOND_COPY = re.compile(r"\.modules_to_save\.(weight|bias)$|\.lm_head\.token_adapter\.trainable_tokens_delta$")


def find_adapter(name: str | Path, allow_pickle: bool = False) -> Path:
    """The folder of a local or hub adapter."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            wanted = [CONFIG, WEIGHTS, *TOKENIZER_FILES, *([PICKLED_WEIGHTS] if allow_pickle else [])]
            folder = Path(snapshot_download(str(name), allow_patterns=wanted))
        except (OSError, HFValidationError):
            raise InputError(f"adapter {name} is neither a folder nor a hub repository that can be reached") from None
    if not (folder / CONFIG).is_file():
        hint = f"; did you mean {folder / 'adapter'}?" if (folder / "adapter" / CONFIG).is_file() else ""
        raise InputError(f"adapter {name} has no {CONFIG}{hint}")
    if not (folder / WEIGHTS).is_file() and not (allow_pickle and (folder / PICKLED_WEIGHTS).is_file()):
        raise InputError(f"adapter {name} has no {WEIGHTS}; pickled weights load only with --allow-pickle")
    return folder


def read_lora(name: str, projections: Mapping[str, Projection], anatomy: Anatomy) -> dict[str, Factors]:
    """Read a plain LoRA as scaled factors, by the name of the linear layer that each pair acts on."""
    config, weights = _read(find_adapter(name), anatomy.model)
    if options := _beyond_factors(config):
        raise _not_for_one_row(name, f"uses {options[0]}")
    factors = {}
    for module, projection in projections.items():
        if not check_target_module_exists(config, module):
            continue
        down, up = (weights.pop(f"{PREFIX}{module}.lora_{side}.weight", None) for side in "AB")
        if down is None or up is None:
            raise _mismatch(name, f"it has no weights for {module}")
        rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, module), config.r)
        if down.shape != (rank, projection.inputs) or up.shape != (projection.outputs, rank):
            raise _mismatch(name, f"its weights for {module} have the wrong shape")
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, module), config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        factors[module] = Factors(down.float().T, up.float().T * scale)
    if stray := next(filter(is_used_for_text, weights), None):
        stray = stray.removeprefix(PREFIX)
        modules = dict(anatomy.model.named_modules())
        if re.sub(r"\.(lora_.*|base_layer\..*|weight|bias)$", "", stray) in modules:
            raise _not_for_one_row(name, f"holds {stray}")
        raise _mismatch(name, f"no linear layer in {anatomy.blocks_name} takes {stray}")
    if not factors:
        raise _mismatch(name, f"no linear layer in {anatomy.blocks_name} is among its target modules")
    return factors


def attach(model: Any, folder: Path) -> PeftModel:
    """Put the model under PEFT, with every weight that acts on text in place. PEFT by itself only warns of strays."""
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            "part of the model is offloaded for lack of memory, and an adapter would be lost there. Merge the adapter "
            "into the model first, or apply it with lab.Adapter"
        )
    config, weights = _read(folder, model)
    config.inference_mode = True
    try:
        _check_replication(config, model)
        # PEFT draws starting values, which the saved ones then replace, from the global generator.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), resized_for(model, weights):
            adapted = get_peft_model(model, config)
            _fill(adapted, weights)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, KeyError, IndexError, TypeError, ImportError, RuntimeError) as error:
        cause = "its weights have the wrong shape" if "size mismatch" in str(error) else first_line(error)
        raise _mismatch(folder, cause) from None
    return adapted


def merges_exactly(adapted: PeftModel, dtype: torch.dtype) -> bool:
    """Say whether the merged model, which runs faster, would give the adapted model's results."""
    config = adapted.active_peft_config
    base = adapted.get_base_model()
    # Half precision and quantisation round a small change away.
    if config.peft_type != "LORA" or dtype != torch.float32 or hasattr(base, "hf_quantizer"):
        return False
    # A tied head would take on the change to the embedding.
    if any(hasattr(module, "base_layer") for module in (base.get_input_embeddings(), base.get_output_embeddings())):
        return False
    # Replicated layers share their weights too, and not every variant of LoRA can be merged.
    return set(_changed_options(config)) <= {*PLAIN_OPTIONS, *DENSE_OPTIONS, "target_parameters"}


def write_lora(
    folder: Path, factors: Mapping[str, tuple[Tensor, Tensor]], anatomy: Anatomy, alpha: float, dropout: float
) -> None:
    """Save unscaled (down, up) pairs as a PEFT folder for the checkpoint's own class.

    The config is written last, so a folder that has one is whole.
    """
    renamed = {anatomy.name_in_checkpoint(module): pair for module, pair in factors.items()}
    weights = {
        f"{PREFIX}{module}.lora_{side}.weight": factor.detach().T.contiguous().cpu()
        for module, pair in renamed.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=anatomy.model.name_or_path or None,
        r=len(next(iter(factors.values()))[1]),
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=sorted(renamed),
        fan_in_fan_out=any(isinstance(item.module, Conv1D) for item in anatomy.projections.values()),
    )
    # PEFT keeps them in a set, whose order would make equal adapters differ from process to process.
    config.target_modules = sorted(renamed)
    config.save_pretrained(str(folder))


def _read(folder: Path, model: Any) -> tuple[Any, dict[str, Tensor]]:
    """The adapter's config and weights, under the names that this model gives its modules."""
    try:
        config = PeftConfig.from_pretrained(str(folder))
        if (folder / WEIGHTS).is_file():
            weights = load_file(folder / WEIGHTS)
        else:
            weights = torch.load(folder / PICKLED_WEIGHTS, map_location="cpu", weights_only=True)
        weights = rename_for(model, config, weights)
    except UnpicklingError:
        raise InputError(f"adapter {folder} cannot be read: its pickle is damaged or holds more than tensors") from None
    except (ValueError, TypeError, KeyError, RuntimeError, EOFError, SafetensorError, re.error) as error:
        raise InputError(f"adapter {folder} cannot be read: {first_line(error)}") from None
    check_acts_on_weights(config)
    _check_loadable(folder, config)
    return config, weights


def _check_loadable(folder: Path, config: Any) -> None:
    start = str(getattr(config, "init_lora_weights", ""))
    if start.startswith(_UNREPEATABLE_STARTS):
        raise InputError(
            f"adapter {folder} uses init_lora_weights={start}, which changed the base in a way that cannot be "
            "repeated; save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    # Under the first, PEFT would import whichever module the adapter names. The second routes between several adapters.
    for option in ("megatron_config", "arrow_config"):
        if getattr(config, option, None):
            raise InputError(f"adapter {folder} uses {option}, which is not supported")


def _check_replication(config: Any, model: Any) -> None:
    """PEFT does not replicate the config's list of layer types, and the forward pass would run past its end."""
    n_layers = sum(end - start for start, end in getattr(config, "layer_replication", None) or ())
    layer_types = getattr(model.config.get_text_config(), "layer_types", None)
    if layer_types and n_layers > len(layer_types):
        raise InputError(
            f"its layer_replication makes {n_layers} layers, and the model's config has types for {len(layer_types)}"
        )


def _fill(adapted: PeftModel, weights: Mapping[str, Tensor]) -> None:
    report = set_peft_model_state_dict(adapted, dict(weights))
    strays = [key for key in report.unexpected_keys if is_used_for_text(key) and not _SECOND_COPY.search(key)]
    if strays:
        raise InputError(f"the model has no place for {strays[0]}")
    # The report also lists every weight of the base, and its names hold the adapter's name.
    unfilled = {key.replace(".default", "") for key in report.missing_keys}
    missing = unfilled & get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    if first := min(filter(is_used_for_text, missing), default=None):
        raise InputError(f"it has no weights for {first}")


def _beyond_factors(config: Any) -> list[str]:
    """The options under which an adapter is more than pairs of factors beside unchanged weights."""
    if config.peft_type != "LORA":
        return [config.peft_type.value]
    if alters_base(vars(config)):
        return [f"init_lora_weights={config.init_lora_weights}"]
    return [option for option in _changed_options(config) if option not in PLAIN_OPTIONS]


def _changed_options(config: LoraConfig) -> list[str]:
    """PEFT lists the options, so one that a later version adds is never taken for harmless."""
    defaults = LoraConfig().to_dict()
    return [option for option, default in defaults.items() if getattr(config, option) not in (default, None, [], {})]


def _not_for_one_row(name: str, cause: str) -> InputError:
    return InputError(f"adapter {name} {cause}, which cannot act on one row; pass it to lab.load instead")


def _mismatch(name: str | Path, cause: str) -> InputError:
    return InputError(f"adapter {name} does not fit this model: {cause}")
