"""Which of the moved tokens to compute again."""

import torch
import torch.nn.functional as F
from torch import Tensor

PHRASE_TOKENS = 7


def select_tokens(attention: Tensor, count: int) -> Tensor:
    """Pick `count` ascending indices by the question's attention, which is (layers, queries, tokens)."""
    # Earlier layers point at the wrong tokens, so they are left out.
    late = attention[len(attention) // 2 :].sum((0, 1)).clamp_min(torch.finfo(attention.dtype).tiny)
    # A fact is a phrase. The logarithm keeps one strong token from carrying all its neighbours.
    scores = F.avg_pool1d(late.log()[None], PHRASE_TOKENS, 1, PHRASE_TOKENS // 2, count_include_pad=False)[0]
    return scores.topk(count).indices.sort().values
