"""Solves sparse linear systems to machine precision."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import bicgstab, splu

EPSILON = float(np.finfo(float).eps)
# Up to this many rows, LU factorization is fast regardless of fill-in.
SMALL_MATRIX_SIZE = 1000


def solve_linear(matrix: sparse.csr_array, rhs: np.ndarray) -> np.ndarray:
    """Solve matrix @ x = rhs, where `matrix` is I - gamma P. The result is not finite if `matrix` is singular.

    On random graphs, LU factorization takes minutes because of fill-in, but BiCGSTAB needs a few dozen iterations.
    On long chains and grids, BiCGSTAB converges slowly, but the LU factors stay sparse.
    """
    if not _has_sparse_factors(matrix) and (solution := _solve_iteratively(matrix, rhs)) is not None:
        return solution
    try:
        # The matrix is diagonally dominant, so it needs no pivoting. panel_size=1 suits very sparse rows.
        factors = splu(matrix.tocsc(), diag_pivot_thresh=0, relax=1, panel_size=1)
    except RuntimeError:
        return np.full(len(rhs), np.nan)
    solution = factors.solve(rhs)
    return solution + factors.solve(rhs - matrix @ solution)


def _has_sparse_factors(matrix: sparse.csr_array) -> bool:
    """Whether `matrix` is small or can be permuted to a low bandwidth, as for a chain or a 2-D grid."""
    size = matrix.shape[0]
    if size <= SMALL_MATRIX_SIZE:
        return True
    permuted_index = np.argsort(reverse_cuthill_mckee(matrix))
    row, column = matrix.nonzero()
    return np.abs(permuted_index[row] - permuted_index[column]).max(initial=0) <= 3 * size**0.5


def _solve_iteratively(matrix: sparse.csr_array, rhs: np.ndarray) -> np.ndarray | None:
    """Restart BiCGSTAB on the true residual until it is within rounding error. Return None on stagnation."""
    solution, residual = np.zeros(len(rhs)), rhs
    norm = np.abs(rhs).max()
    # With a sparse `rhs`, BiCGSTAB breaks down immediately unless the initial guess is random.
    initial_guess = np.random.default_rng(0).uniform(-1e-3, 1e-3, len(rhs))
    while norm > 2 * EPSILON * np.abs(solution).max():
        with np.errstate(all="ignore"):
            candidate = solution + norm * bicgstab(matrix, residual / norm, initial_guess, rtol=1e-8, maxiter=100)[0]
            residual = rhs - matrix @ candidate
        previous_norm, norm = norm, np.abs(residual).max()
        if norm < previous_norm:
            solution = candidate
        if not norm < previous_norm / 10:
            return solution if min(previous_norm, norm) <= 16 * EPSILON * np.abs(solution).max() else None
    return solution
