"""Finds near copies: neighbouring frames of a video, and a photo that was resized, shifted or saved again.

Random projection trees propose a few candidates for each image by its outline and by its pattern, in nearly linear
time. A candidate is a near copy if the two textures correlate under some shift. Images that are merely alike differ in
their textures.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from framework.annotations.sketches import SIDE, VECTOR_NORM, Sketches

Pairs = NDArray[np.intp]  # (P, 2), rows of sketches

_TREES, _LEAF_SIZE, _CANDIDATES = 8, 512, 2
_LEAST_LIKENESS = 0.4 * VECTOR_NORM**2  # of a candidate's vector
_CHUNK = 256

# Simple drawings, such as two digits, can coincide by chance. So the less detail a pair has, the better it must match.
_DETAIL = (8, 25, 50, 80)
_LEAST_CORRELATION = (0.85, 0.75, 0.6, 0.4)
_LARGEST_SHIFT = (3, 3, SIDE // 4, SIDE // 4)


def link_near_copies(sketches: Sketches) -> Pairs:
    """Returns pairs of near copies: not every pair, but enough to connect the frames of each clip."""
    links = find_near_copies(sketches, np.arange(len(sketches)), np.ones(len(sketches), bool))
    new = links
    # Where a clip stands still, a frame's candidates are all of that moment. So sets that grew look outside themselves.
    while len(new):
        sets = connected_sets(links, len(sketches))
        new = find_near_copies(sketches, sets, np.isin(sets, sets[new]), candidates=1)
        links = np.concatenate([links, new])
    return links


def connected_sets(links: Pairs, count: int) -> NDArray[np.intp]:
    """Returns a number for each of `count` nodes, which is the same for the nodes that `links` connect."""
    from scipy.sparse import coo_matrix, csgraph  # slow to import, and most data has no near copies

    graph = coo_matrix((np.ones(len(links)), tuple(links.T)), (count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def find_near_copies(
    sketches: Sketches, sets: NDArray[np.intp], is_query: NDArray[np.bool_], candidates: int = _CANDIDATES
) -> Pairs:
    """Returns pairs of a query and a near copy of it that has another number in `sets`."""
    rows = np.flatnonzero(sketches["detail"] >= _DETAIL[0])
    # Products of these small integers are exact in float32, so every machine finds the same candidates.
    vectors = (sketches[name][rows].astype(np.float32) for name in ("outline", "pattern"))
    pairs = rows[np.concatenate([_propose(each, sets[rows], is_query[rows], candidates) for each in vectors])]
    distinct, places = np.unique(np.sort(pairs), axis=0, return_inverse=True)
    matches = [_match(sketches, distinct[start : start + _CHUNK]) for start in range(0, len(distinct), _CHUNK)]
    return pairs[np.concatenate(matches)[places.ravel()]] if matches else pairs


def _propose(vectors: NDArray[np.float32], sets: NDArray[np.intp], is_query: NDArray[np.bool_], count: int) -> Pairs:
    """Pairs each query with up to `count` rows of other sets, those whose vectors are most like its own."""
    trees = _TREES if len(vectors) > _LEAF_SIZE else 1
    found = np.zeros((len(vectors), trees, count), np.int64)  # the likeness in the high 32 bits, and the row
    for tree in range(trees):
        for leaf in _leaves(vectors, np.arange(len(vectors)), np.random.RandomState(tree)):
            if not len(queries := leaf[is_query[leaf]]):
                continue
            likeness = vectors[queries] @ vectors[leaf].T
            likeness[sets[queries, None] == sets[leaf]] = 0
            for rank in range(count):
                best = np.arange(len(queries)), likeness.argmax(1)
                found[queries, tree, rank] = likeness[best].astype(np.int64) << 32 | leaf[best[1]]
                likeness[best] = 0
    ranked = np.sort(found.reshape(len(vectors), trees * count))
    ranked[:, 1:][ranked[:, 1:] == ranked[:, :-1]] = 0  # several trees found it
    ranked = np.sort(ranked)[:, -count:]
    queries, ranks = np.nonzero(ranked >> 32 >= _LEAST_LIKENESS)
    return np.stack([queries, ranked[queries, ranks] & 0xFFFFFFFF], axis=1)


def _leaves(
    vectors: NDArray[np.float32], rows: NDArray[np.intp], random: np.random.RandomState
) -> Iterator[NDArray[np.intp]]:
    """Halves the rows along the line between two of them, until each part fits a leaf."""
    if len(rows) <= _LEAF_SIZE:
        yield rows
        return
    first, second = vectors[rows[random.randint(len(rows), size=2)]]
    for half in np.array_split(rows[np.argsort(vectors[rows] @ (first - second), kind="stable")], 2):
        yield from _leaves(vectors, half, random)


def _match(sketches: Sketches, pairs: Pairs) -> NDArray[np.bool_]:
    """Returns whether the textures of each pair correlate well enough, at their best shift."""
    textures, detail = sketches["texture"][pairs].astype(np.float32), sketches["detail"][pairs].min(1)
    spectra = np.fft.rfft2(textures)
    products = np.fft.irfft2(spectra[:, 0] * spectra[:, 1].conj())  # (P, SIDE, SIDE), by circular shift
    numbers, (ys, xs) = np.arange(len(pairs)), np.divmod(products.reshape(len(pairs), -1).argmax(1), SIDE)
    peaks, gains = products[numbers, ys, xs], np.zeros(len(pairs))
    for down, right in ((1, 0), (0, 1)):  # the top of a parabola, for a shift by part of a pixel
        before, after = (products[numbers, (ys + way * down) % SIDE, (xs + way * right) % SIDE] for way in (-1, 1))
        gains += (before - after) ** 2 / (8 * (2 * peaks - before - after) + 1)
    correlation = (peaks + gains) / np.sqrt((textures**2).sum((2, 3)).prod(1))
    shift = np.max([np.minimum(each, SIDE - each) for each in (ys, xs)], axis=0)
    least, largest = (np.interp(detail, _DETAIL, each) for each in (_LEAST_CORRELATION, _LARGEST_SHIFT))
    return (correlation >= least) & (shift <= largest)
