"""The sizes that the general assignment's kernels and their launchers share. params.cuh says what they describe."""

GROUP, GROUP_BITS = 64, 30
TILE = 128  # centroids are padded to whole tiles
CHUNK = 64  # and dimensions to whole chunks
AFFINE_TAIL = 8  # an affine map is its padded shift, then the scale, then whether it is the identity

CROWDED_BITS = 7  # of a row's groups and classes together
CROWD_ROWS = 128  # in a tile
CROWD_ROUNDS = 2  # each resolves distances some 30 times shorter than the one before
LEVELS = 32
COUNTERS_BYTES = 4 * (1 + 2 * CROWD_ROUNDS + 2 * (LEVELS + 1))
HISTORY_BYTES = 4 * (3 + LEVELS + 1)
