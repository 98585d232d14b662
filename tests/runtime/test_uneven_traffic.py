"""Sends, and all-to-all with blocks of any size."""

import numpy as np
import pytest

import opbase as ob

MIB = 1 << 20
# Of the 910B2: one of the seven links of a server's mesh, and the network port, in bytes a µs.
NEAR, FAR = 196e3 * 0.75 / 7, 25e3 * 0.85


def test_a_send_reaches_its_target_and_nobody_else_takes_part():
    with ob.Cluster(ranks=3) as cluster:
        xs = [ob.from_numpy(np.full((2, 5), rank, np.float32)) for rank in cluster]
        got = [ob.ops.send(xs[r][:, 1:], source=2, target=0) for r in cluster if r != 1]
        np.testing.assert_array_equal([each.numpy() for each in got], np.full((2, 2, 4), 2))


@pytest.mark.parametrize(("target", "rate"), [(7, NEAR), (8, FAR)])
@pytest.mark.parametrize("identical", [False, True])
def test_a_send_takes_the_link_between_its_ranks(target, rate, identical):
    with ob.Cluster(ranks=9, values=False, identical=identical, representative=3) as cluster:
        for rank in cluster:
            if rank in (3, target):
                ob.ops.send(ob.create_tensor([256 * MIB], "int8"), source=3, target=target)
        cluster.synchronize()
        assert cluster.now_us == pytest.approx(256 * MIB / rate, rel=0.02)


def test_rows_arrive_sorted_by_kind_and_come_back():
    counts = np.random.default_rng(0).integers(0, 4, (3, 3, 2))  # source, target, kind
    labels = [
        [(s, t, k) for t, k in np.ndindex(3, 2) for _ in range(counts[s, t, k])] for s in range(3)
    ]
    with ob.Cluster(ranks=3) as cluster:
        xs = [ob.from_numpy(np.array(labels[rank], np.int32)) for rank in cluster]
        ends = [ob.from_numpy(counts[rank].cumsum().reshape(3, 2)) for rank in cluster]
        there = [ob.ops.all_to_all_v(xs[rank], ends[rank], capacity=24) for rank in cluster]
        back = [
            ob.ops.all_to_all_v(*there[rank], axis=1, capacity=len(labels[rank]))
            for rank in cluster
        ]
        for rank in cluster:
            wanted = [row for rows in labels for row in rows if row[1] == rank]
            wanted.sort(key=lambda row: row[2])
            rows, new_ends = (each.numpy() for each in there[rank])
            np.testing.assert_array_equal(rows[: len(wanted)], wanted)
            np.testing.assert_array_equal(new_ends.ravel(), counts[:, rank].T.cumsum())
            np.testing.assert_array_equal(back[rank][0].numpy(), labels[rank])


def exchange_us(counts, values, **attrs):
    """Ranks 0, 8 and 16 are in three servers."""
    with ob.Cluster(ranks=17, values=values) as cluster:
        operands = {
            rank: (
                ob.from_numpy(np.zeros((6, MIB), np.int8)),
                ob.from_numpy(np.cumsum(counts).reshape(3, 1)),
            )
            for rank in cluster
            if rank % 8 == 0
        }
        cluster.synchronize()
        for rank in operands:
            with cluster.rank(rank):
                ob.ops.all_to_all_v(*operands[rank], group=[0, 8, 16], **attrs)
        cluster.synchronize()
        spans = cluster.devices[0].trace.spans
        return next(span.duration_us for span in spans if span.kind == "collective")


def test_the_busiest_port_decides_whether_it_sends_or_receives():
    even, hot = exchange_us([2, 2, 2], True), exchange_us([6, 0, 0], True)
    assert hot - even == pytest.approx((12 - 4) * MIB / FAR)
    assert exchange_us([6, 0, 0], False, assumed_rows=[6, 0, 0]) == pytest.approx(hot)


@pytest.mark.parametrize(
    ("counts", "attrs", "message"),
    [
        ([6, 0, 0], {"capacity": 12}, "raise the capacity"),
        ([6, -1, 0], {}, "must never fall"),
        ([6, 1, 0], {}, "within the 6 rows"),
        ([2, 2, 2], {"assumed_rows": [1, 2]}, "one for each of 3 ranks"),
        ([2, 2, 2], {"axis": 1}, "with 3 along axis 1"),
    ],
)
def test_bad_exchanges_name_the_cause(counts, attrs, message):
    with pytest.raises(ob.OpbaseError, match=message):
        exchange_us(counts, True, **attrs)
