"""Reads and writes PEFT adapter folders.

An adapter is used in two ways. `attach` puts any kind of adapter on the whole model, for `lab.load`. `read_lora` reads
a plain LoRA as pairs of matrices, which `lab.Adapter` applies to single rows of a batch.
"""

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
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lab.errors import InputError, first_line
from lab.files.lora_options import (
    CONFIG,
    DENSE_OPTIONS,
    PEFT_PREFIX,
    PICKLED_WEIGHTS,
    PLAIN_OPTIONS,
    WEIGHTS,
    LoraOptions,
    alters_base,
)
from lab.files.weight_names import is_used_for_text
from lab.hooks.checkpoints.adapter_names import rename_for
from lab.hooks.checkpoints.adapter_tokens import TOKENIZER_FILES, resized_for
from lab.hooks.engine.rows import Factors
from lab.hooks.introspection.anatomy import Anatomy, Projection, check_acts_on_weights
from lab.runs.manifest import files_hash

# These initialisations move part of the base into the factors. They use a calibration set or a random SVD, and the
# adapter's folder holds neither.
_UNREPEATABLE_INITS = ("corda", "astra", "lora_ga", "pissa_niter")
# Under `megatron_config`, PEFT would import whichever module the adapter names. `arrow_config` routes between several
# adapters.
_UNSUPPORTED_OPTIONS = ("megatron_config", "arrow_config")
# When PEFT saves the embedding layers whole, it writes these tensors a second time, under names that it never reads.
_SECOND_COPY = re.compile(r"\.modules_to_save\.(weight|bias)$|\.lm_head\.token_adapter\.trainable_tokens_delta$")
# What follows the module's name in the name of a saved tensor.
_TENSOR_SUFFIX = re.compile(r"\.(lora_.*|base_layer\..*|weight|bias)$")


def find_adapter(name: str | Path, allow_pickle: bool = False) -> Path:
    """Return the folder of an adapter, and download it first if `name` is a Hub repository."""
    folder = Path(name).expanduser()
    weight_files = [WEIGHTS, PICKLED_WEIGHTS] if allow_pickle else [WEIGHTS]
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(str(name), allow_patterns=[CONFIG, *weight_files, *TOKENIZER_FILES]))
        except (OSError, HFValidationError):
            raise InputError(f"adapter {name} is neither a folder nor a hub repository that can be reached") from None
    if not (folder / CONFIG).is_file():
        hint = f"; did you mean {folder / 'adapter'}?" if (folder / "adapter" / CONFIG).is_file() else ""
        raise InputError(f"adapter {name} has no {CONFIG}{hint}")
    if not any((folder / file).is_file() for file in weight_files):
        raise InputError(f"adapter {name} has no {WEIGHTS}; pickled weights load only with --allow-pickle")
    return folder


def hash_adapter(folder: Path) -> str:
    """Hash an adapter's configuration and weights."""
    files = [folder / name for name in (CONFIG, WEIGHTS, PICKLED_WEIGHTS)]
    return files_hash(file for file in files if file.is_file())


def read_lora(name: str, projections: Mapping[str, Projection], anatomy: Anatomy) -> dict[str, Factors]:
    """Read a plain LoRA as scaled factors, by the name of the linear layer that each pair acts on."""
    config, weights = _read_adapter(find_adapter(name), anatomy.model)
    _check_is_plain_lora(name, config)
    try:
        options = LoraOptions.from_config(vars(config))
    except InputError as error:
        raise InputError(f"adapter {name} cannot be read: {error}") from None

    factors = {}
    for module, projection in projections.items():
        if not check_target_module_exists(config, module):
            continue
        down = weights.pop(f"{PEFT_PREFIX}{module}.lora_A.weight", None)
        up = weights.pop(f"{PEFT_PREFIX}{module}.lora_B.weight", None)
        if down is None or up is None:
            raise _does_not_fit(name, f"it has no weights for {module}")
        rank = options.rank_of(module)
        if down.shape != (rank, projection.inputs) or up.shape != (projection.outputs, rank):
            raise _does_not_fit(name, f"its weights for {module} have the wrong shape")
        factors[module] = Factors(down.float().T, up.float().T * options.scale_of(module))

    _check_none_left_over(name, weights, anatomy)
    if not factors:
        raise _does_not_fit(name, f"no linear layer in {anatomy.blocks_name} is among its target modules")
    return factors


def attach(model: Any, folder: Path) -> PeftModel:
    """Wrap the model in PEFT and load the adapter. A weight that is missing or has no place is an error."""
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            "part of the model is offloaded for lack of memory, and an adapter would be lost there. Merge the adapter "
            "into the model first, or apply it with lab.Adapter"
        )
    config, weights = _read_adapter(folder, model)
    config.inference_mode = True
    try:
        _check_layer_replication(config, model)
        # PEFT draws starting values, which the saved ones then replace, from the global generator.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), resized_for(model, weights):
            adapted = get_peft_model(model, config)
            _load_weights_strictly(adapted, weights)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, KeyError, IndexError, TypeError, ImportError, RuntimeError) as error:
        cause = "its weights have the wrong shape" if "size mismatch" in str(error) else first_line(error)
        raise _does_not_fit(folder, cause) from None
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
    return set(_non_default_options(config)) <= {*PLAIN_OPTIONS, *DENSE_OPTIONS, "target_parameters"}


def write_lora(
    folder: Path, factors: Mapping[str, tuple[Tensor, Tensor]], anatomy: Anatomy, alpha: float, dropout: float
) -> None:
    """Save unscaled (down, up) pairs as a PEFT folder, under the module names of the checkpoint's own class.

    The config is written last, so a folder that has one is whole.
    """
    weights = {}
    target_modules = []
    for module, (down, up) in factors.items():
        saved_name = anatomy.name_in_checkpoint(module)
        weights[f"{PEFT_PREFIX}{saved_name}.lora_A.weight"] = down.detach().T.contiguous().cpu()
        weights[f"{PEFT_PREFIX}{saved_name}.lora_B.weight"] = up.detach().T.contiguous().cpu()
        target_modules.append(saved_name)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})

    _, first_up = next(iter(factors.values()))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=anatomy.model.name_or_path or None,
        r=len(first_up),
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=target_modules,
        fan_in_fan_out=any(isinstance(projection.module, Conv1D) for projection in anatomy.projections.values()),
    )
    # PEFT turns the list into a set, whose order would make equal adapters differ from process to process.
    config.target_modules = sorted(target_modules)
    config.save_pretrained(str(folder))


def _read_adapter(folder: Path, model: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return PEFT's config and the adapter's weights, under the names that this model gives its modules."""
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
    init = str(getattr(config, "init_lora_weights", ""))
    if init.startswith(_UNREPEATABLE_INITS):
        raise InputError(
            f"adapter {folder} uses init_lora_weights={init}, which changed the base in a way that cannot be "
            "repeated; save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    for option in _UNSUPPORTED_OPTIONS:
        if getattr(config, option, None):
            raise InputError(f"adapter {folder} uses {option}, which is not supported")


def _check_layer_replication(config: Any, model: Any) -> None:
    """Refuse more layers than the model's config has types for, because PEFT does not lengthen that list."""
    layer_ranges = getattr(config, "layer_replication", None) or ()
    n_layers = sum(end - start for start, end in layer_ranges)
    layer_types = getattr(model.config.get_text_config(), "layer_types", None)
    if layer_types and n_layers > len(layer_types):
        raise InputError(
            f"its layer_replication makes {n_layers} layers, and the model's config has types for {len(layer_types)}"
        )


def _load_weights_strictly(adapted: PeftModel, weights: Mapping[str, Tensor]) -> None:
    """Load the weights, and raise where PEFT would only warn. Weights that text never reaches are ignored."""
    report = set_peft_model_state_dict(adapted, dict(weights))
    for key in report.unexpected_keys:
        if is_used_for_text(key) and not _SECOND_COPY.search(key):
            raise InputError(f"the model has no place for {key}")
    # The report also lists every weight of the base, and its names hold the adapter's name, "default".
    not_loaded = {key.replace(".default", "") for key in report.missing_keys}
    adapter_keys = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
    missing = [key for key in not_loaded & adapter_keys if is_used_for_text(key)]
    if missing:
        raise InputError(f"it has no weights for {min(missing)}")


def _check_is_plain_lora(name: str, config: Any) -> None:
    """Refuse an adapter that is more than pairs of factors beside unchanged weights."""
    if config.peft_type != "LORA":
        raise _not_for_one_row(name, f"uses {config.peft_type.value}")
    if alters_base(vars(config)):
        raise _not_for_one_row(name, f"uses init_lora_weights={config.init_lora_weights}")
    for option in _non_default_options(config):
        if option not in PLAIN_OPTIONS:
            raise _not_for_one_row(name, f"uses {option}")


def _check_none_left_over(name: str, unused_weights: Mapping[str, Tensor], anatomy: Anatomy) -> None:
    """Refuse a tensor that acts on text and is not a factor of a linear layer in the blocks."""
    left_over = [key.removeprefix(PEFT_PREFIX) for key in unused_weights if is_used_for_text(key)]
    if not left_over:
        return
    tensor = left_over[0]
    module = _TENSOR_SUFFIX.sub("", tensor)
    if module in dict(anatomy.model.named_modules()):
        raise _not_for_one_row(name, f"holds {tensor}")
    raise _does_not_fit(name, f"no linear layer in {anatomy.blocks_name} takes {tensor}")


def _non_default_options(config: LoraConfig) -> list[str]:
    """List the options that are set. PEFT supplies the names, so an option of a later version is noticed too."""
    defaults = LoraConfig().to_dict()
    return [option for option, default in defaults.items() if getattr(config, option) not in (default, None, [], {})]


def _not_for_one_row(name: str, cause: str) -> InputError:
    return InputError(f"adapter {name} {cause}, which cannot act on one row; pass it to lab.load instead")


def _does_not_fit(name: str | Path, cause: str) -> InputError:
    return InputError(f"adapter {name} does not fit this model: {cause}")
