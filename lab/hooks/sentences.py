"""A sentence encoder, as a monitor of text that is separate from the model under study."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from lab.errors import InputError, first_line
from lab.hooks.introspection.checksum import checksums
from lab.hooks.loading import _quiet

_WINDOW, _WINDOWS_A_BATCH = 256, 32


class SentenceEncoder:
    def __init__(self, name: str | Path, device: torch.device) -> None:
        source = str(Path(name).expanduser())
        try:
            with _quiet():
                self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
                model = AutoModel.from_pretrained(source, use_safetensors=True, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"the encoder {name} cannot be loaded: {first_line(error)}") from None
        if self._tokenizer.pad_token is None or model.config.is_encoder_decoder:
            raise InputError(f"{name} is not a sentence encoder; try sentence-transformers/all-MiniLM-L6-v2")
        self._model = model.to(device).eval()

    def checksum(self) -> str:
        return checksums(self._model, self._tokenizer).saved

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """The mean over all of a text's tokens, read in windows. If any text takes several, then also their maximum."""
        length = min(_WINDOW, self._tokenizer.model_max_length)
        cut = self._tokenizer(list(texts), truncation=True, max_length=length, return_overflowing_tokens=True)
        windows, means = cut["input_ids"], []
        for start in range(0, len(windows), _WINDOWS_A_BATCH):
            with _quiet():
                batch = self._tokenizer.pad(
                    {"input_ids": windows[start : start + _WINDOWS_A_BATCH]}, return_tensors="pt"
                )
            mask = batch.to(self._model.device)["attention_mask"][..., None]
            means.append(((self._model(**batch).last_hidden_state.float() * mask).sum(1) / mask.sum(1)).cpu())
        counts = torch.tensor(cut["overflow_to_sample_mapping"]).bincount().tolist()
        parts, sizes = torch.cat(means).split(counts), torch.tensor(list(map(len, windows))).float().split(counts)
        pooled = torch.stack([size @ part / size.sum() for part, size in zip(parts, sizes, strict=True)])
        return torch.hstack([pooled, torch.stack([part.amax(0) for part in parts])]) if max(counts) > 1 else pooled
