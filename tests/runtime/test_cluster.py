from pathlib import Path

import numpy as np
import pytest

import opbase as ob
from opbase.studies.accuracy.collectives import collective_us, compare_collectives, mean_errors

MEASURED = Path(__file__).parents[3] / "shared" / "silicon" / "collectives-a3.csv"
MIB = 1 << 20


def on_every_rank(program, *inputs):
    """Each of `inputs` has an array for each rank. Returns each rank's result."""
    with ob.Cluster(ranks=len(inputs[0])) as cluster:
        tensors = [[ob.from_numpy(each[rank]) for each in inputs] for rank in cluster]
        results = [program(*tensors[rank]) for rank in cluster]
        return [result.numpy() for result in results]


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-9, 9, shape).astype(np.float32)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("ranks", [1, 3])
def test_values(ranks, axis):
    x = integers(ranks, 6, 3, 9)
    parts = [np.split(each, ranks, axis) for each in x]
    expected = {
        "all_gather": [np.concatenate(x, axis)] * ranks,
        "reduce_scatter": np.split(x.sum(0), ranks, axis),
        "all_to_all": [np.concatenate([p[rank] for p in parts], axis) for rank in range(ranks)],
    }
    for name, wanted in expected.items():
        got = on_every_rank(lambda t, name=name: getattr(ob.ops, name)(t, axis=axis), x)
        np.testing.assert_array_equal(got, wanted)


def test_reductions_in_place_on_strided_views_and_broadcast():
    x = integers(4, 5, 8)
    got = on_every_rank(lambda t: ob.ops.all_reduce(t[:, ::2], out=t[:, ::2], op="max"), x)
    np.testing.assert_array_equal(got, [x[:, :, ::2].max(0)] * 4)
    np.testing.assert_array_equal(
        on_every_rank(lambda t: ob.ops.broadcast(t, root=2), x), [x[2]] * 4
    )


def test_half_precision_is_summed_in_float32():
    x = np.array([[2048], [1], [1]], np.float16)
    assert on_every_rank(ob.ops.all_reduce, x)[0] == 2050


def test_groups_meet_separately():
    def program(x):
        rank = ob.current_device().rank
        return ob.ops.all_reduce(x, group=[rank % 2, rank % 2 + 2])

    got = on_every_rank(program, np.array([[1], [10], [100], [1000]], np.int32))
    assert np.ravel(got).tolist() == [101, 1010, 101, 1010]


@pytest.mark.parametrize("chunks", [None, 3])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_overlapped_products(chunks, batch):
    a, b = integers(2, *batch, 20, 24), integers(2, 24, 17, seed=1)
    total = sum(x @ w for x, w in zip(a, b, strict=True))
    expected = {
        "matmul_all_reduce": [total] * 2,
        "matmul_reduce_scatter": np.split(total, 2, -2),
        "all_gather_matmul": [np.concatenate(a, -2) @ w for w in b],
    }
    for name, wanted in expected.items():
        call = getattr(ob.ops, name)
        got = on_every_rank(lambda x, w, call=call: call(x, w, tiling={"chunks": chunks}), a, b)
        np.testing.assert_array_equal(got, wanted)


def time_of(program, *shapes, ranks=8, identical=True):
    with ob.Cluster(ranks=ranks, values=False, identical=identical) as cluster:
        tensors = [[ob.create_tensor(shape, "float16") for shape in shapes] for _ in cluster]
        cluster.synchronize()
        start = cluster.now_us
        for rank in cluster:
            program(*tensors[rank])
        cluster.synchronize()
        return cluster.now_us - start


@pytest.mark.parametrize(
    ("fused", "apart", "rows"),
    [
        ("matmul_all_reduce", lambda a, b: ob.ops.all_reduce(ob.ops.matmul(a, b)), 8192),
        ("matmul_reduce_scatter", lambda a, b: ob.ops.reduce_scatter(ob.ops.matmul(a, b)), 8192),
        ("all_gather_matmul", lambda a, b: ob.ops.matmul(ob.ops.all_gather(a), b), 1024),
    ],
)
def test_overlap_hides_much_of_the_shorter_part(fused, apart, rows):
    shapes = (rows, 4096), (4096, 4096)
    assert 0.5 < time_of(getattr(ob.ops, fused), *shapes) / time_of(apart, *shapes) < 0.85


@pytest.mark.parametrize("ranks", [4, 16])
def test_one_rank_stands_for_identical_ones(ranks):
    def program(a, b):
        ob.ops.all_to_all(ob.ops.matmul_all_reduce(a, b))

    shapes = (2048, 512), (512, 2048)
    assert time_of(program, *shapes, ranks=ranks) == pytest.approx(
        time_of(program, *shapes, ranks=ranks, identical=False)
    )


def test_a_mesh_gives_each_peer_its_own_link():
    spec = ob.load_chip("ascend910b2").cluster
    link = spec.server.bandwidth * spec.server.efficiency / 7
    for ranks in (2, 8):
        simulated = collective_us("ascend910b2", "all_gather", ranks, 256 * MIB)
        assert simulated == pytest.approx(256 * MIB / link, rel=0.01)


def test_between_servers_each_block_crosses_the_network_once():
    network = ob.load_chip("ascend910b2").cluster.network
    crossing_us = 63 * 16 * MIB / (network.bandwidth * network.efficiency)
    simulated = collective_us("ascend910b2", "all_gather", 512, 16 * MIB)
    assert crossing_us <= simulated < 1.2 * crossing_us


def test_collectives_contend_only_for_the_links_that_they_share():
    def two_streams(second_group):
        def program(x):
            for group in ([0, 1], second_group):
                ob.ops.all_gather(x, group=group, stream=ob.create_stream())

        return time_of(program, [64 * MIB])

    assert two_streams([0, 1]) == pytest.approx(2 * two_streams([0, 2]), rel=0.03)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: ob.ops.all_gather(x),
        lambda x: ob.ops.all_reduce(x[:4]),
        lambda x: ob.ops.all_reduce(x, op="max"),
        lambda x: ob.ops.all_reduce(ob.ops.cast(x, dtype="float32")),
    ],
)
def test_mismatched_calls_name_both_ranks(other):
    with pytest.raises(ob.OpbaseError, match=r"rank 1 calls .* rank 0 calls all_reduce") as raised:
        calls = [ob.ops.all_reduce, other]
        time_of(lambda x: calls.pop(0)(x), [8], ranks=2, identical=False)
    assert raised.value.status == ob.Status.DEADLOCK
    assert str(raised.value).count("test_cluster.py") == 2


def test_a_rank_that_never_calls_is_a_deadlock():
    expected = r"of rank 0 waits for rank 2 to reach the all_reduce at .*test_cluster.py"
    with pytest.raises(ob.OpbaseError, match=expected) as raised, ob.Cluster(ranks=3) as cluster:
        for rank in (0, 1):
            with cluster.devices[rank]:
                ob.ops.all_reduce(ob.from_numpy(np.ones(4, np.float32)))
    assert raised.value.status == ob.Status.DEADLOCK


def test_groups_that_wait_for_each_other_in_a_circle_are_a_deadlock():
    def program(x):
        rank = ob.current_device().rank
        for peer in ((rank + 1) % 3, (rank - 1) % 3):
            ob.ops.all_reduce(x, group=sorted([rank, peer]))

    with pytest.raises(
        ob.OpbaseError, match=r"(?s)rank 0 waits for rank 1.*rank 2 waits for rank 0"
    ):
        time_of(program, [8], ranks=3, identical=False)


@pytest.mark.skipif(not MEASURED.exists(), reason="the measurements are not at hand")
def test_accuracy_on_measured_collectives():
    errors = mean_errors(compare_collectives(MEASURED, "ascend910c"))
    assert errors["64 MiB and up"] < 0.15
    assert errors["256 KiB and under"] < 0.30


@pytest.mark.parametrize("shape", [(0, 4), ()])
def test_empty_and_scalar_tensors(shape):
    x = np.ones((2, *shape), np.float32)
    np.testing.assert_array_equal(on_every_rank(ob.ops.all_reduce, x), 2 * x)


def test_only_the_root_of_a_broadcast_needs_values():
    with ob.Cluster(ranks=2) as cluster:
        makers = [lambda: ob.create_tensor([3], "float32"), lambda: ob.from_numpy(integers(3))]
        copies = [ob.ops.broadcast(makers[rank](), root=1) for rank in cluster]
        np.testing.assert_array_equal(copies[0].numpy(), integers(3))


def test_running_out_of_memory_behind_an_unmet_collective():
    with pytest.raises(ob.OpbaseError, match="out of memory"):
        time_of(
            lambda x: ob.ops.relu(ob.ops.all_gather(x)).address,
            [10 << 30],
            ranks=2,
            identical=False,
        )


def test_one_group_in_two_orders_is_a_mismatch():
    cluster = ob.Cluster(ranks=2, values=False)
    with pytest.raises(ob.OpbaseError, match=r"mismatched .*group=\[1, 0\]"):
        for rank in cluster:
            ob.ops.all_gather(ob.create_tensor([8], "float32"), group=[rank, 1 - rank])
