"""The handshake: an all-gather of one fixed size that opens each collective call.

Ranks that are in different calls, or one that has failed, are found out here. In an exchange whose sizes they
disagreed on, they would hang or crash.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch

from kernelproof.gpu.ranks import Ranks, require_same

PAYLOAD_SIZE = 5  # that a rank may tell, besides one for each rank
_FAILED = -1  # in place of a digest


@dataclass(frozen=True)
class Handshake:
    ranks: Ranks
    module: int  # tells the group's modules apart
    device: Callable[[], torch.device]

    def perform(self, call: str, settings: Mapping[str, object], *numbers: torch.Tensor) -> list[list[int]]:
        """Each rank's numbers, once all are seen to be in this call with these settings. The host waits."""
        terms = {"the call to make": call, "which module to call": self.module, **settings}
        digest = int.from_bytes(hashlib.blake2b(repr(terms).encode(), digest_size=7).digest())
        messages = self._gather(digest, *numbers)
        digests = {message[0] for message in messages}
        if _FAILED in digests:
            with self.ranks.together():
                pass  # raises that rank's error
        if len(digests) > 1:
            require_agreement(self.ranks, terms)
        return [message[1:] for message in messages]

    def fail(self, error: Exception) -> NoReturn:
        """In place of `perform`."""
        self._gather(_FAILED)
        with self.ranks.together():
            raise error

    def _gather(self, digest: int, *numbers: torch.Tensor) -> list[list[int]]:
        device = self.device()
        parts = [torch.tensor([digest], device="cpu"), *numbers]
        message = torch.cat([part.to(device, non_blocking=True) for part in parts])
        message = torch.nn.functional.pad(message, (0, 1 + PAYLOAD_SIZE + self.ranks.size - len(message)))
        return self.ranks.gather(message).tolist()


def require_agreement(ranks: Ranks, terms: Mapping[str, object]) -> None:
    """Compares the terms as text, which is what a handshake's digest is made of."""
    require_same(dict(enumerate(ranks.gather_objects({name: repr(value) for name, value in terms.items()}))))
