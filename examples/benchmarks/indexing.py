"""Times the ops that choose, scatter and sum over paths beside eager PyTorch, forward and backward.

An argument names a build of `indexing.rs` to time in place of a new one.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from single_ops import compare, least_seconds

# As in indexing.rs.
SIZES = [(2, 16, 24), (32, 200, 300)]


def times(batch: int, rows: int, cols: int) -> dict[str, float]:
    x, other = torch.randn(batch, rows, cols, requires_grad=True), torch.rand(batch, rows, cols)
    mask, ids = torch.rand(rows, cols) < 0.5, torch.randint(rows, (batch * rows,))
    labels, base = torch.randint(1, cols, (batch, rows // 4)), torch.zeros(rows, cols)

    def scatter(values: Tensor, kind: str) -> Tensor:
        return base.scatter_reduce(0, ids[:, None].expand(-1, cols), values.view(-1, cols), kind, include_self=False)

    def segment_softmax() -> Tensor:
        exponentials = (x.view(-1, cols) - scatter(x.detach(), "amax").index_select(0, ids)).exp()
        return exponentials / base.index_add(0, ids, exponentials).index_select(0, ids)

    attention = torch.nn.MultiheadAttention(cols, 4, batch_first=True)
    encoder = torch.nn.TransformerEncoderLayer(cols, 4, 4 * cols, batch_first=True)
    layers = {"multihead_attention": attention, "transformer_encoder_layer": encoder}
    calls: dict[str, Callable[[], Tensor]] = {
        "cumsum": lambda: x.cumsum(2),
        "cumsum, middle axis": lambda: x.cumsum(1),
        "log_sum_exp": lambda: x.logsumexp(2),
        "topk": lambda: x.topk(4).values,
        "topk of a quarter": lambda: x.topk(cols // 4).values,
        "masked_fill": lambda: x.masked_fill(mask, 0),
        "einsum": lambda: torch.einsum("bqd,bkd->bqk", x, other),
        "scatter_reduce, mean": lambda: scatter(x, "mean"),
        "scatter_reduce, max": lambda: scatter(x, "amax"),
        "segment_softmax": segment_softmax,
        "index_select": lambda: x.view(-1, cols).index_select(0, ids),
        "embedding_bag, mean": lambda: F.embedding_bag(ids.view(batch * 4, -1), x.view(-1, cols), mode="mean"),
        "embedding_bag, max": lambda: F.embedding_bag(ids.view(batch * 4, -1), x.view(-1, cols), mode="max"),
        "multihead_attention": lambda: attention(x, x, x, need_weights=False)[0],
        "transformer_encoder_layer": lambda: encoder(x),
        "kl_div": lambda: F.kl_div(x, other, reduction="batchmean"),
        "ctc": lambda: F.ctc_loss(x.transpose(0, 1), labels, [rows] * batch, [rows // 4] * batch),
    }
    weights = {name: list(layer.parameters()) for name, layer in layers.items()}
    return {name: least_seconds(call, [x, *weights.get(name, [])]) for name, call in calls.items()}


if __name__ == "__main__":
    compare("indexing", times, SIZES)
