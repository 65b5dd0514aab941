"""Real vectors in any number: a text encoder's last hidden states, one for each token of a text."""

from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from kernelproof.lab import Run
from kernelproof.lab.datasets import WIKITEXT, WIKITEXT_ON_HUB, fetch_from_hub
from kernelproof.lab.validation import errors_of

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WINDOW, STRIDE = 128, 60  # tokens. One that is in two windows has a different vector in each
_WEIGHTS = "model.safetensors"
_VALIDATION = WIKITEXT_ON_HUB[0], WIKITEXT_ON_HUB[1].replace("/test-", "/validation-"), WIKITEXT_ON_HUB[2]
_WINDOWS_AT_ONCE, _CHARACTERS_PER_TOKEN = 256, 16  # the second is generous, and only limits what is tokenized


def embed(run: Run, encoder: str, corpus: str | None, rows: int) -> Tensor | None:
    """Unit vectors [N, d] on the host, fewer than `rows` if the text is short. They are fp16 if a GPU made them.

    If the default encoder cannot be fetched: None, with that on record. Any other must load.
    """
    folder = Path(encoder).expanduser()
    if encoder == MINILM and not run.was_given("encoder") and not fetch_from_hub(MINILM, _WEIGHTS):
        note = f"{MINILM} could not be fetched from the hub, so the sets made from token embeddings are left out"
        run.fall_back("encoder", note, (MINILM, _WEIGHTS))
        return None
    run.fall_back("encoder", "")

    from transformers import AutoModel, AutoTokenizer
    from transformers.utils import logging

    logging.disable_progress_bar()
    source, dtype = folder if folder.is_dir() else encoder, torch.float16 if run.on_gpu else torch.float32
    with errors_of("encoder"):
        tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModel.from_pretrained(source, dtype=dtype)

    count = -(-rows // WINDOW)
    lines = _text(run, corpus)[: _CHARACTERS_PER_TOKEN * (WINDOW + STRIDE * count)].split("\n")
    ids = [token for line in tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"] for token in line]
    if len(ids) < WINDOW:
        raise ValueError(f"corpus: needs at least {WINDOW} tokens, and has {len(ids)}")
    windows = torch.tensor(ids).unfold(0, WINDOW, STRIDE)[:count]
    run.record_data("the encoder's tokens", windows.numpy())
    model = model.to(run.device).eval()
    with torch.no_grad():
        states = (model(part.to(run.device)).last_hidden_state for part in windows.split(_WINDOWS_AT_ONCE))
        return torch.cat([normalize(part.float(), dim=2).to(dtype).cpu() for part in states]).flatten(0, 1)[:rows]


def _text(run: Run, corpus: str | None) -> str:
    """WikiText's test split alone gives just over half of the full profile's rows."""
    loaded = run.corpus(corpus)
    if loaded.name == WIKITEXT and (parquet := fetch_from_hub(*_VALIDATION)):
        return "\n".join([loaded.text, *pd.read_parquet(parquet)["text"]])
    return loaded.text
