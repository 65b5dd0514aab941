"""The other tokenizers, behind the calls that suit each best."""

import hashlib
import math
import sys
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any, ClassVar

import numpy as np
import tokenizers
import torch

from kernelproof.bpe.vocab import disk_cache
from kernelproof.gpu.device import resolve_device
from kernelproof.lab import Peer, Process, Unavailable, style
from kernelproof.lab.bench.host import usable_cores
from kernelproof.lab.bench.releases import locate
from kernelproof.studies.gputok.providers.base import (
    PAD_ID,
    Flat,
    Inputs,
    TokenizerProvider,
    attention_mask,
    upload,
)
from kernelproof.studies.gputok.vocabularies import LLAMA, QWEN, Source
from kernelproof.studies.gputok.workloads import PAPER_TOKENS, Prompt, Text


class Tiktoken(TokenizerProvider):
    name, bulk_bytes = style.TIKTOKEN, 16e6

    def supports(self, workload: Text) -> bool:
        return workload.source.encoding is not None

    @staticmethod
    def make(source: Source) -> Any:
        return source.encoding

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode_ordinary(text)

    def encode_batch(self, tokenizer: Any, texts: list[str]) -> Any:
        return tokenizer.encode_ordinary_batch(texts, num_threads=usable_cores())


class TiktokenAsPublished(Tiktoken):
    """The call that the paper times, which also searches the text for special tokens."""

    name, longest_prompt = f"{style.TIKTOKEN} (encode)", PAPER_TOKENS

    supports = TokenizerProvider.supports

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode(text)


class TiktokenToArray(Tiktoken):
    """Its quickest calls, for where no list is wanted."""

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode_to_numpy(text, disallowed_special=())

    def encode_flat(self, tokenizer: Any, texts: list[str]) -> Flat:
        if len(texts) == 1:
            return (ids := self.encode(tokenizer, texts[0])), np.array([len(ids)])
        threads = min(4, usable_cores())  # on short texts, more only contend for the GIL
        return self.flatten(tokenizer.encode_ordinary_batch(texts, num_threads=threads))


class Tokenizers(TokenizerProvider):
    """The quickest call of the Rust library beneath transformers, which works out no offsets."""

    name, bulk_bytes = f"{style.HUGGING_FACE} (backend)", 4e6
    longest_prompt: float = PAPER_TOKENS

    @staticmethod
    def make(source: Source) -> Any:
        return source.load_backend()

    def encode(self, tokenizer: Any, text: str) -> Any:
        return self.encode_batch(tokenizer, [text])[0].ids

    def encode_batch(self, tokenizer: Any, texts: list[str]) -> Any:
        return tokenizer.encode_batch_fast(texts, add_special_tokens=False)

    def flatten(self, output: Any) -> Flat:
        return super().flatten([row.ids for row in output])


class Tokenizers1(Tokenizers):
    """That library's rewrite. transformers needs the old one, so a copy under `authors_code` gets its own process."""

    name, requires, look = "tokenizers 1.0", ("tokenizers",), ("#999933", "h")
    longest_prompt, bulk_bytes = math.inf, 64e6

    def __init__(self, authors_code: str | None = None, *, variant: str = "") -> None:
        self.folder = locate(authors_code, "tokenizers-[1-9]*.dist-info")
        super().__init__(variant=variant, process=Process(path=[self.folder]) if self.folder else None)

    def load(self, device: torch.device) -> None:
        if not hasattr(tokenizers.Tokenizer, "compile"):
            raise Unavailable(f"is not under authors_code, and the installed tokenizers is {tokenizers.__version__}")

    @staticmethod
    def make(source: Source) -> Any:
        return tokenizers.Tokenizer.from_file(str(source.plain_file)).compile()  # type: ignore[attr-defined]

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode(text, add_special_tokens=False)

    def ids(self, tokenizer: Any, text: str) -> list[int]:
        return self.encode(tokenizer, text).ids

    def encode_batch(self, tokenizer: Any, texts: list[str]) -> Any:
        return tokenizer.encode_batch(texts, add_special_tokens=False)


class Tokenizers1InProcess(Tokenizers1):
    """Imported under another name, for many vocabularies: another process would load one again for each workload."""

    module, loads_without_gil = "tokenizers1", True

    def __init__(self, authors_code: str | None = None) -> None:
        super().__init__(authors_code)
        self.process = None

    def import_and_load(self, device: torch.device, importer: Callable[..., Peer]) -> list[Peer]:
        if self.folder is None:
            raise Unavailable("is not under authors_code")
        if self.module not in sys.modules:
            spec: Any = spec_from_file_location(self.module, self.folder / "tokenizers" / "__init__.py")
            sys.modules[self.module] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[self.module])
        return [importer(self.module, f"tokenizers ({self.name})")]

    @staticmethod
    def make(source: Source) -> Any:
        return sys.modules[Tokenizers1InProcess.module].Tokenizer.from_file(str(source.plain_file)).compile()

    def encode_flat(self, tokenizer: Any, texts: list[str]) -> Flat:
        if len(texts) == 1:
            return (ids := np.from_dlpack(self.encode(tokenizer, texts[0]).ids_dlpack)), np.array([len(ids)])
        rows = [np.from_dlpack(row.ids_dlpack) for row in self.encode_batch(tokenizer, texts)]
        return np.concatenate(rows, dtype=np.int32), np.array(list(map(len, rows)))


class TokTier(TokenizerProvider):
    """The GPU engine that its own benchmarks time, without the router above it. It leaves its ids on the GPU.

    `variant` is the engine's kind of encoder: "graph", or "fused" for the same kernels without a CUDA graph.
    """

    name, requires, look = "TokTier", ("toktier",), ("#E69F00", "P")
    clock, needs_gpu = "wall", True
    families: ClassVar = {QWEN: "qwen3_8b", LLAMA: "llama_3_1_8b"}  # none of its families has GPT-2's split

    def __init__(self, authors_code: str | None = None, *, variant: str = "graph") -> None:
        super().__init__(variant=variant)
        self.path = [folder] if (folder := locate(authors_code, "toktier/__init__.py")) else []

    def supports(self, workload: Text) -> bool:
        return workload.source.name in self.families

    @staticmethod
    def make(source: Source) -> Any:
        from toktier.engine.gpu.engine import GpuEngine
        from toktier.engine.gpu.handles import VerifiedHandle
        from toktier.engine.gpu.options import GpuOptions

        data, family = source.file.read_bytes(), TokTier.families[source.name]
        digest = hashlib.sha256(data).hexdigest()
        (folder := disk_cache.folder() / "toktier" / digest).mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_bytes(data)  # it looks for that name
        handle = VerifiedHandle(family, folder, digest, {"tokenizer.json": digest})
        options = GpuOptions(device=str(resolve_device(source.device)))
        engine = GpuEngine.create({family: handle}, cache_dir=folder, options=options)
        return {kind: engine.encoder(family, kind=kind) for kind in ("graph", "fused")}

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer[self.variant].encode_view(text)


class Gigatoken(TokenizerProvider):
    name, requires = style.GIGATOKEN, ("gigatoken",)

    @staticmethod
    def make(source: Source) -> Any:
        import gigatoken

        return gigatoken.Tokenizer(str(source.plain_file))

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode(text)

    def encode_batch(self, tokenizer: Any, texts: list[Any]) -> Any:
        return tokenizer.encode_batch(texts)

    def flatten(self, output: Any) -> Flat:
        layout = output.layout
        return layout.content.data, np.diff(layout.offsets.data)

    def encode_flat(self, tokenizer: Any, texts: list[str]) -> Flat:
        if len(texts) == 1:
            return (ids := tokenizer.encode(texts[0])), np.array([len(ids)])
        return super().encode_flat(tokenizer, texts)


class GigatokenPadded(Gigatoken):
    name = f"{style.GIGATOKEN} (its own padding)"

    def supports(self, workload: Text) -> bool:
        return not isinstance(workload, Prompt)

    def model_input(self, tokenizer: Any, device: torch.device) -> Callable[[list[str]], Inputs]:
        def call(texts: list[str]) -> Inputs:
            ids, lengths = tokenizer.encode_batch_padded(texts, PAD_ID)
            return upload(ids, device).long(), attention_mask(lengths, ids.shape[1], device).long()

        return call


class Fastokens(TokenizerProvider):
    name, requires, bulk_bytes = style.FASTOKENS, ("fastokens",), 64e6
    loads_without_gil = True

    @staticmethod
    def make(source: Source) -> Any:
        import fastokens

        return fastokens.Tokenizer.from_file(str(source.plain_file))

    def encode(self, tokenizer: Any, text: str) -> Any:
        return tokenizer.encode_batch_flat([text])

    def ids(self, tokenizer: Any, text: str) -> list[int]:
        return self.encode_flat(tokenizer, [text])[0].tolist()

    def encode_batch(self, tokenizer: Any, texts: list[str]) -> Any:
        return tokenizer.encode_batch_flat(texts)

    def flatten(self, output: Any) -> Flat:
        ids, offsets = output
        return np.frombuffer(ids, np.int32), np.diff(np.frombuffer(offsets, np.int64))
