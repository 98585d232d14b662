import numpy as np
import pytest

import opbase as ob
from opbase.frontends.huggingface.decoder import Decoder
from opbase.frontends.huggingface.deployment import deploy
from opbase.frontends.huggingface.parts.cache import CacheCapacity
from opbase.frontends.huggingface.parts.forward import Group
from opbase.frontends.huggingface.parts.parallel import Place

PAGE = 16


@pytest.fixture
def worst_error():
    return _worst_error


def _worst_error(model, weights, ids, expected, chunks, chip="ascend910b2", **options):
    """Of the logits after each chunk of `ids`, on every rank of the last stage.

    `expected` has the logits at every position. Data-parallel ranks each take their own sequences.
    """
    plan = deploy(model, ob.load_chip(chip), **{"dtype": "fp32"} | options)
    shares = np.split(np.arange(len(ids)), plan.parallel.lockstep)
    capacity, errors = CacheCapacity(len(shares[0]), ids.shape[1], max(chunks[1:]), PAGE), []
    with ob.Cluster(plan.chip, plan.parallel.ranks) as cluster:
        own = [shares[Place(plan.parallel, rank).data] for rank in cluster]
        decoders = [Decoder(plan, capacity, weights) for _ in cluster]
        for tokens, end in zip(chunks, np.cumsum(chunks).tolist(), strict=True):
            group = Group(tokens, (end - tokens,) * capacity.sequences)
            sent = [decoders[r].upload(ids[own[r], end - tokens : end].ravel()) for r in cluster]
            logits = [decoders[r].forward(decoders[r].start([group]), sent[r]) for r in cluster]
            for rank in range(cluster.size - plan.parallel.stage_ranks, cluster.size):
                wanted = expected[own[rank], end - 1]
                error = np.linalg.norm(logits[rank].numpy().astype(float) - wanted)
                errors.append(error / np.linalg.norm(wanted))
    return np.max(errors)
