"""First tables whose every element depends only on the seed and its own place, so that a rank draws just its rows."""

import torch

ELEMENTS_AT_ONCE = 2**20
# SplitMix64's constants, as the signed integers that torch multiplies modulo 2⁶⁴.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def fill_uniform(shard: torch.Tensor, seed: int, table: int, first_row: int, table_rows: int) -> None:
    """Within ±1/√table_rows."""
    key = int(_draws(seed, torch.tensor(table, device="cpu")))
    first = first_row * shard.shape[1]
    for piece in shard.view(-1).split(ELEMENTS_AT_ONCE):
        draws = _draws(key, torch.arange(first, first + len(piece), device=shard.device))
        piece.copy_((draws >> 40).float() * (table_rows**-0.5 / 2**23))
        first += len(piece)


def rank_mask(rank: int) -> int:
    """Turns the module's seed into a rank's, and back. With one seed, all shards would round with the same noise."""
    return rank * _STRIDE % 2**63


def _draws(key: int, places: torch.Tensor) -> torch.Tensor:
    """Without SplitMix64's last shift, which leaves the high bits as they are."""
    bits = (places + 1) * _STRIDE + key
    for shift, factor in _ROUNDS:
        bits ^= (bits >> shift) & (2 ** (64 - shift) - 1)
        bits *= factor
    return bits
