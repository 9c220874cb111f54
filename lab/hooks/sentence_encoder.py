"""A sentence encoder, which embeds text for a monitor that is separate from the model under study."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from lab.errors import InputError, first_line
from lab.hooks.checkpoints.pretrained import quiet_transformers
from lab.hooks.introspection.checksum import checksums

# A longer text is read in several windows.
_MAX_WINDOW_TOKENS = 256
_WINDOWS_PER_BATCH = 32


class SentenceEncoder:
    """Turns texts into vectors with an encoder from the Hub or a folder, such as all-MiniLM-L6-v2."""

    def __init__(self, name: str | Path, device: torch.device) -> None:
        source = str(Path(name).expanduser())
        try:
            with quiet_transformers():
                self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
                model = AutoModel.from_pretrained(source, use_safetensors=True, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"the encoder {name} cannot be loaded: {first_line(error)}") from None
        if self._tokenizer.pad_token is None or model.config.is_encoder_decoder:
            raise InputError(f"{name} is not a sentence encoder; try sentence-transformers/all-MiniLM-L6-v2")
        self._model = model.to(device).eval()

    def checksum(self) -> str:
        """Hash the encoder's weights, config and tokenizer."""
        return checksums(self._model, self._tokenizer).saved

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Embed each text as the mean over all its tokens, which gives [texts, width].

        If any text needs several windows, each text's maximum over its windows is appended, giving [texts, 2 * width].
        """
        max_length = min(_MAX_WINDOW_TOKENS, self._tokenizer.model_max_length)
        encoded = self._tokenizer(list(texts), truncation=True, max_length=max_length, return_overflowing_tokens=True)
        windows = encoded["input_ids"]
        windows_per_text = torch.tensor(encoded["overflow_to_sample_mapping"]).bincount().tolist()
        embeddings_by_text = self._embed_windows(windows).split(windows_per_text)
        lengths_by_text = torch.tensor([len(window) for window in windows]).float().split(windows_per_text)

        means = []
        for embeddings, lengths in zip(embeddings_by_text, lengths_by_text, strict=True):
            means.append(lengths @ embeddings / lengths.sum())
        if max(windows_per_text) == 1:
            return torch.stack(means)
        maxima = [embeddings.amax(dim=0) for embeddings in embeddings_by_text]
        return torch.hstack([torch.stack(means), torch.stack(maxima)])

    def _embed_windows(self, windows: list[list[int]]) -> Tensor:
        """Return the mean of each window's last hidden states, as [windows, width]."""
        means = []
        for start in range(0, len(windows), _WINDOWS_PER_BATCH):
            with quiet_transformers():
                batch_ids = windows[start : start + _WINDOWS_PER_BATCH]
                batch = self._tokenizer.pad({"input_ids": batch_ids}, return_tensors="pt")
            batch = batch.to(self._model.device)
            hidden = self._model(**batch).last_hidden_state.float()
            mask = batch["attention_mask"][..., None]
            means.append(((hidden * mask).sum(dim=1) / mask.sum(dim=1)).cpu())
        return torch.cat(means)
