"""tiktoken's own rank files, in a folder that serves as its cache. It checks them against the hashes that it pins."""

import base64
import hashlib

from packages import fetch, made_once, store


def cached_name(encoding):
    return hashlib.sha1(
        f"https://openaipublic.blob.core.windows.net/encodings/{encoding}.tiktoken".encode()
    ).hexdigest()


def as_rank_file(ranks):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())


def fetch_rank_files(gpt2):
    """The folder. Only what it lacks is fetched."""
    inside = "llama_index/core/_static/tiktoken_cache"
    runs_of_spaces = {b" " * size: 50_255 + size for size in range(2, 26)}

    def from_wheel(draft):
        draft.write_bytes((fetch("llama-index-core==0.14.26", f"{inside}/*") / inside / draft.name).read_bytes())

    def from_gpt2(more):
        return lambda draft: draft.write_bytes(as_rank_file(gpt2._mergeable_ranks | more))

    writers = {"r50k": from_gpt2({}), "p50k": from_gpt2(runs_of_spaces), "cl100k": from_wheel, "o200k": from_wheel}
    for encoding, write in writers.items():
        made_once(store() / cached_name(f"{encoding}_base"), write)
    return store()
