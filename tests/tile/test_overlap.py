"""The quick proof that boxes lie apart, against a list of their elements."""

import itertools
import random

import numpy as np

from opbase.tile.checks.overlap import are_tiles
from opbase.tile.ir.footprints import Boxes


def elements(offset, sizes, strides):
    return {offset + np.dot(index, strides) for index in itertools.product(*map(range, sizes))}


def test_boxes_that_pass_for_tiles_share_no_element():
    rng, proved = random.Random(0), 0
    for _ in range(1500):
        strides = rng.choice([(6, 1), (1, 5), (12, 4, 1), (4, 4, 1), (7, 2)])
        offsets = [rng.randrange(-4, 20) for _ in range(2)]
        sizes = [[rng.randint(1, 3) for _ in strides] for _ in offsets]
        if are_tiles(Boxes(np.arange(2), np.array(offsets), [*np.array(sizes).T], strides)):
            proved += 1
            first, second = map(elements, offsets, sizes, [strides] * 2)
            assert first.isdisjoint(second)
    assert proved > 30
