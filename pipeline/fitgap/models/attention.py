"""The attention head: learned queries that pool a frozen encoder's patches.

Averaging an image's patches drowns a crack or a spot that covers one of them. Here each query
weighs the patches by how well they match it, so it can pick out that one.

    attention[q, p] = softmax over p of  queries[q] . patches[p] * scale
    pooled[q]       = sum over p of  attention[q, p] * patches[p]
    logits          = linear(class token, pooled[0], pooled[1], ...)
"""

import torch
from torch import Tensor, nn

NUM_QUERIES = 8
# The usual 1 / sqrt(width) times this. Adam moves all weights alike, and at the learning rate that
# suits the linear layer the attention would otherwise stay nearly uniform.
SHARPNESS = 24


class AttentionHead(nn.Module):
    """Maps standardised tokens (n, 1 + patches, width), the class token first, to logits."""

    def __init__(self, width: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.queries = nn.Parameter(0.02 * torch.randn(NUM_QUERIES, width))
        self.scale = SHARPNESS / width**0.5
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear((1 + NUM_QUERIES) * width, outputs)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def attention(self, patches: Tensor) -> Tensor:
        """Returns each query's weights on the patches, (n, queries, patches)."""
        # A plain matmul would first copy the patches, which takes longer than the product.
        queries = (self.scale * self.queries).expand(patches.shape[0], -1, -1)
        return torch.bmm(queries, patches.mT).softmax(2)

    def forward(self, tokens: Tensor) -> Tensor:
        class_token, patches = tokens[:, 0], tokens[:, 1:]
        pooled = torch.bmm(self.attention(patches), patches)
        return self.linear(self.dropout(torch.cat([class_token, pooled.flatten(1)], 1)))

    def patch_logits(self, tokens: Tensor) -> Tensor:
        """Returns each patch's term of the logits, (n, patches, outputs).

        With the class token's term and the bias, they add up to the logits exactly.
        """
        patches = tokens[:, 1:]
        weight = self.linear.weight.unflatten(1, (1 + NUM_QUERIES, -1))[:, 1:]
        values = torch.einsum("npw,oqw->nqpo", patches, weight)
        return (self.attention(patches)[..., None] * values).sum(1)
