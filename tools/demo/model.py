"""A small transformer in which a token attends to its own document only."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NUM_BLOCKS, WIDTH, NUM_HEADS = 4, 64, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, mask: Tensor, position_ids: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, NUM_HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotate(q, position_ids), rotate(k, position_ids)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


def rotate(x: Tensor, position_ids: Tensor) -> Tensor:
    """Rotary position embedding."""
    a, b = x.chunk(2, dim=-1)
    angles = position_ids[:, None, :, None] * torch.logspace(0, -3, a.shape[-1], device=x.device)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Stage(nn.Module):
    """One PP rank's part. A parameter has the same name and first value on every layout."""

    def __init__(self, vocab_size: int, pp_rank: int, pp_size: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        embedding = nn.Embedding(vocab_size, WIDTH)
        blocks = {str(number): Block() for number in range(NUM_BLOCKS)}
        head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocab_size))
        self.embedding = embedding if pp_rank == 0 else nn.Identity()
        self.blocks = nn.ModuleDict(
            {n: block for n, block in blocks.items() if int(n) * pp_size // NUM_BLOCKS == pp_rank}
        )
        self.head = head if pp_rank == pp_size - 1 else nn.Identity()

    def forward(self, x: Tensor, segment_ids: Tensor, position_ids: Tensor) -> Tensor:
        mask = (segment_ids[:, None, :, None] == segment_ids[:, None, None, :]).tril()
        x = self.embedding(x)
        for block in self.blocks.values():
            x = block(x, mask, position_ids)
        output: Tensor = self.head(x)
        return output
