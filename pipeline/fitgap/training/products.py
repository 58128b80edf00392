"""The product of a few rows with many, on which linear models spend most of their time."""

import torch
from torch import Tensor

# On x86, `@` goes to MKL, which leaves AMD's widest instructions idle. oneDNN uses them.
ONEDNN_ON_X86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def row_products(few: Tensor, many: Tensor) -> Tensor:
    """few @ many.T, where no gradient is needed."""
    if ONEDNN_ON_X86 and few.is_cpu and few.dtype == torch.float32:
        # What torch.compile calls for a linear layer. The public way to oneDNN copies `many`.
        products: Tensor = torch.ops.mkldnn._linear_pointwise(few, many, None, "none", [], "")
        return products
    return few @ many.T
