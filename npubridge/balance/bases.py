"""Bases in which rounding does the least harm.

Rows x are stored as x @ A. With S their second moment, and G that of the weights which read them,
the error after those weights is about tr(A' S A) tr(inv(A) G inv(A')). It is least where
P = A A' solves P S P = G. A rotation then spreads every direction evenly over the channels.
"""

import numpy as np

from npubridge.ir.tensor import Array

_DAMPING = 0.02  # of the mean eigenvalue: samples do not show every direction that can occur


def powers(matrix: Array, *exponents: float) -> list[Array]:
    values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(values, 1e-12 * values[-1])
    return [(vectors * values**exponent) @ vectors.T for exponent in exponents]


def damped(matrix: Array, share: float = _DAMPING) -> Array:
    floor = share * np.trace(matrix) / len(matrix) + 1e-30
    return np.asarray(matrix + floor * np.eye(len(matrix)))


def best_metric(moment: Array, readers: Array) -> Array:
    """The P of the module's text."""
    root, inverse = powers(moment, 0.5, -0.5)
    return np.asarray(inverse @ powers(root @ readers @ root, 0.5)[0] @ inverse)


def spreading(basis: Array, moment: Array) -> Array:
    """The basis, rotated so that each principal direction is equally strong in all channels."""
    _, directions = np.linalg.eigh(basis.T @ moment @ basis)
    return np.asarray(basis @ directions @ flat_rotation(len(basis)))


def flat_rotation(size: int) -> Array:
    """An orthogonal matrix without large entries: Hartley's, in a shuffled order."""
    generator = np.random.default_rng(0)
    angles = 2 * np.pi * np.outer(generator.permutation(size), np.arange(size)) / size
    return np.asarray((np.cos(angles) + np.sin(angles)) / np.sqrt(size))


def best_basis(moment: Array, readers: Array) -> Array:
    moment = damped(moment)
    return spreading(powers(best_metric(moment, damped(readers)), 0.5)[0], moment)
