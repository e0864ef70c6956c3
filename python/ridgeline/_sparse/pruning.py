"""The ways to choose two weights of each four. Each watches a layer's inputs, then prunes it."""

import torch
from torch import Tensor

from ridgeline._sparse.weight import prune

_DAMPING = 0.01
_BLOCK_COLUMNS = 128


class Magnitude:
    """Keeps the largest weights."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def watch(self, tokens: Tensor) -> None:
        """`tokens` is float32, a row each. In-place ops keep it so under autocast."""

    def pruned(self) -> Tensor:
        return prune(self.matrix)


class Wanda(Magnitude):
    """Weighs each weight by the norm of its input feature (Sun, Liu, Bair and Kolter, 2023)."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__(matrix)
        self.squares = matrix.new_zeros(matrix.shape[1], dtype=torch.float32)

    def watch(self, tokens: Tensor) -> None:
        self.squares += tokens.square().sum(0)

    def pruned(self) -> Tensor:
        # Among features that never fired, magnitude decides.
        scores = self.matrix.float() * self.squares.sqrt().clamp_min(1e-20)
        return self.matrix.masked_fill(prune(scores) == 0, 0)


class SparseGpt(Magnitude):
    """Lets later columns make up for each dropped weight (Frantar and Alistarh, 2023)."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__(matrix)
        self.hessian = matrix.new_zeros(matrix.shape[1], matrix.shape[1], dtype=torch.float32)

    def watch(self, tokens: Tensor) -> None:
        self.hessian.addmm_(tokens.T, tokens)

    def pruned(self) -> Tensor:
        factor = self._inverse_factor()
        columns = self.matrix.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for start in range(0, len(columns), _BLOCK_COLUMNS):
            block = slice(start, start + _BLOCK_COLUMNS)
            errors = _prune_block(columns[block], factor[block, block])
            columns[block.stop :].addmm_(factor[block, block.stop :].T, errors, alpha=-1)
        return columns.T.to(self.matrix.dtype)

    def _inverse_factor(self) -> Tensor:
        """The upper triangular U whose U.T @ U is the damped Hessian's inverse.

        Factoring the flipped Hessian gives U's inverse directly, which spares a second, worse
        conditioned factorisation.
        """
        flipped = self.hessian.flip(0, 1)
        mean = flipped.diagonal().mean()
        flipped /= torch.where(mean > 0, mean, 1)
        for damping in (_DAMPING, 10 * _DAMPING, 100 * _DAMPING):  # rounding may need more
            flipped.diagonal().add_(damping)
            lower, failed = torch.linalg.cholesky_ex(flipped)
            if not failed:
                identity = torch.eye(len(lower), device=lower.device, dtype=lower.dtype)
                return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
        raise ValueError("sparsify: a layer's inputs are too large for float32 sums of squares")


def _prune_block(columns: Tensor, factor: Tensor) -> Tensor:
    """In place. Returns the errors that the columns after the block must absorb."""
    errors = torch.zeros_like(columns)
    pivots = factor.diagonal()[:, None]
    for first in range(0, len(columns), 4):
        group = slice(first, first + 4)
        dropped = prune((columns[group] / pivots[group]).T).T == 0
        for column, drops in enumerate(dropped, first):
            errors[column] = columns[column] * drops / pivots[column]
            columns[column].masked_fill_(drops, 0)
            columns[column + 1 :].addr_(factor[column, column + 1 :], errors[column], alpha=-1)
    return errors


METHODS = {"magnitude": Magnitude, "wanda": Wanda, "sparsegpt": SparseGpt, "reconstruct": SparseGpt}
