"""A short run through every path of the linear compression kernels, for compute-sanitizer."""

import torch
from lce_oracles import check_output, random_problem

from kernelproof import linear_compress
from kernelproof.gpu import streams
from kernelproof.lce.cuda import hopper, hopper_tiles, mma, mma_tiles

stream = streams.current_stream(torch.device("cuda", 0))
stream.multiprocessors = 2  # several tiles a block, at a size that the sanitizer gets through
if stream.capability == (9, 0):
    tiles = hopper_tiles.tiles_for(433)
    for tile, kc in (tiles[0], 270), (tiles[0], 5), (tiles[2], 450), (tiles[-1], 130):
        problem = random_problem(b=4, u=2, m=233, ku=37, kc=kc, n=72, dtype=torch.float16)
        problem.cand_to_user[1] = 2
        for user_tile in tile, None:
            on_gpu = [tensor.cuda() for tensor in problem]
            check_output(hopper.compress(*on_gpu, stream, hopper_tiles.Plan(user_tile, tile)).cpu(), problem)

*_, smallest = tiles = mma_tiles.tiles_for(233, mma_tiles.Limits.of(stream))
for n, user_tile in (72, smallest), (72, None), (69, smallest):
    problem = random_problem(b=7, u=2, m=233, ku=37, kc=70, n=n, dtype=torch.float16)
    problem.cand_to_user[1] = 2
    on_gpu = [tensor.cuda() for tensor in problem]
    check_output(mma.compress(*on_gpu, stream, mma_tiles.Plan(user_tile, tiles[0])).cpu(), problem)

for users, dtype in (2, torch.float32), (7, torch.float32), (2, torch.float16):
    leaves = random_problem(u=users, n=9, dtype=dtype, device="cuda").trainable()
    out = linear_compress(*leaves)
    out.backward(torch.ones_like(out))
torch.cuda.synchronize()
