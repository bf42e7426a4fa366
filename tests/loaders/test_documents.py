"""Packed rows, loss masks, changes of length and `balance`, on several ranks."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from pipeline_data import (
    ExchangeError,
    Exclude,
    FillInTheMiddle,
    MaskRepeats,
    Phase,
    PipelineLoader,
    Source,
    TokenFileError,
    TransformError,
)
from tests.corpora import documents, stream_of, write_megatron, write_npy, write_olmo, write_raw
from tests.loaders.expected import FIELDS, assert_is_share, steps_of
from tests.ranks.world import topology_of

VOCAB_SIZE = 30


@pytest.fixture
def stream(tmp_path):
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(1.5, 1.3, 400)).astype(int)
    tokens = rng.integers(1, VOCAB_SIZE, lengths.sum())
    tokens[np.cumsum(lengths) - 1] = 0
    path = write_megatron(tmp_path / "a", tokens)
    mask = {"loss_mask_paths": write_raw(tmp_path / "m", tokens % 3 > 0, "uint8")}
    return stream_of(
        Source("plain", write_npy(tmp_path / "b.npy", tokens)),
        Source("indexed", path, boundaries="index", **mask),
        Source("best", path, packing="best_fit", **mask),
        Source("whole", path, packing="whole", overlong="split", pad_to_multiple=4),
        seq_len=16,
        global_batch_size=16,
        eot_token_id=0,
        phases=[Phase(2, seq_len=32, global_batch_size=8)],
    )


def load_and_resume(stream, sizes, ownership):
    options = {"micro_batch_size": 1, "ownership": ownership, "end_step": 4}
    with PipelineLoader(stream, topology_of(**sizes), **options) as loader:
        steps = steps_of(loader)
        loader.load_state_dict(stream.state_at(1))
        return steps + steps_of(loader)


@pytest.mark.parametrize("ownership", ["full", "min", "replicated"])
@pytest.mark.parametrize("sizes", [{"pp": 4}, {"pp": 2, "dp": 2}], ids=str)
def test_every_layout_and_ownership_gives_the_streams_rows(ranks, stream, sizes, ownership):
    assert ranks.run(load_and_resume, stream, sizes, ownership) == [[0, 1, 2, 3, 1, 2, 3]] * 4


@pytest.mark.parametrize("ownership", ["full", "min", "replicated"])
def test_shuffled_and_transformed_rows_are_the_same_in_a_pipeline(ranks, tmp_path, ownership):
    path = write_megatron(tmp_path / "a", documents(4000, 0))
    transforms = [Exclude(range(0, 40, 3)), FillInTheMiddle(1, 2, 3), MaskRepeats(min_count=2)]
    sources = [
        Source(packing, path, packing=packing, shuffle="documents", transforms=transforms)
        for packing in ("windows", "best_fit")
    ]
    stream = stream_of(*sources, seq_len=16, global_batch_size=16, eot_token_id=0)
    results = ranks.run(load_and_resume, stream, {"pp": 2, "dp": 2}, ownership)
    assert results == [[0, 1, 2, 3, 1, 2, 3]] * 4


def load_under_cp(stream):
    topology = topology_of(pp=2, cp=2)
    options = {"micro_batch_size": 2, "end_step": 3, "context_layout": "zigzag"}
    with PipelineLoader(stream, topology, **options) as loader:
        for batch in loader:
            chunks = np.arange(stream.seq_len_at(batch.step)).reshape(4, -1)
            assert_is_share(batch, loader, chunks[[topology.cp_rank, 3 - topology.cp_rank]].ravel())
        return loader.stats["steps"]


def test_cp_ranks_get_their_columns_and_count_their_targets(ranks, stream):
    assert ranks.run(load_under_cp, stream) == [3] * 4


def train(stream, sizes, balance):
    """Each step's rows and costs, the summed loss and gradient, and the loader's figures."""
    topology, steps = topology_of(**sizes), []
    torch.manual_seed(0)
    model, total = torch.nn.Embedding(VOCAB_SIZE, VOCAB_SIZE).double(), 0
    options = {"micro_batch_size": 1, "balance": balance, "end_step": 4}
    with PipelineLoader(stream, topology, **options) as loader:
        for batch in loader:
            whole = stream.batch(batch.step, batch.rows)
            assert all(
                np.array_equal(getattr(batch, name), getattr(whole, name)) for name in FIELDS
            )
            assert (
                batch.source_ids.tolist() == stream.locate(batch.step, batch.rows).source.tolist()
            )
            assert batch.micro(1).rows.tolist() == [batch.rows[1]]
            x, segments = model(batch.input_ids), batch.segment_ids
            mask = (segments[:, :, None] == segments[:, None, :]).tril()
            logits = F.scaled_dot_product_attention(x, x, x, mask).flatten(0, 1)
            total += F.cross_entropy(logits, batch.targets.flatten(), reduction="sum")
            steps.append((batch.rows.tolist(), (batch.cu_seqlens.diff() ** 2).sum(1).tolist()))
    total.backward()
    sums = torch.cat([total.detach()[None], model.weight.grad.flatten()])
    dist.all_reduce(sums, group=topology.dp_group)
    return steps, sums.numpy(), loader.stats, loader.state_dict()


@pytest.mark.parametrize("sizes", [{"dp": 4}, {"pp": 2, "dp": 2}], ids=str)
def test_balance_evens_the_costs_and_keeps_rows_gradients_and_state(ranks, stream, sizes):
    plain, balanced = (ranks.run(train, stream, sizes, b)[: sizes["dp"]] for b in (False, True))
    np.testing.assert_allclose(balanced[0][1], plain[0][1], rtol=1e-12, atol=1e-12)
    assert balanced[0][3] == plain[0][3]
    imbalances = []
    for results in (plain, balanced):
        by_step = list(zip(*(steps for steps, *_ in results), strict=True))
        for step, shares in enumerate(by_step):
            assert sorted(r for rows, _ in shares for r in rows) == [
                *range(stream.batch_size(step))
            ]
        loads = np.array([[sum(costs) for _, costs in shares] for shares in by_step])
        imbalances.append(loads.max(axis=1).sum() / loads.mean(axis=1).sum())
    for _, costs in balanced[0][0]:
        rising = costs[::-1] if "pp" not in sizes else [costs[0], costs[-1], *costs[1:-1]]
        assert rising == sorted(costs)
    stats = balanced[0][2]
    assert [stats["imbalance_without_balance"], stats["imbalance"]] == pytest.approx(imbalances)
    assert imbalances[1] < 1.06 < imbalances[0]


def balance_on_one_rank(stream):
    with pytest.raises(ExchangeError, match="balance"):
        PipelineLoader(stream, topology_of(dp=4), micro_batch_size=1, balance=dist.get_rank() == 0)


def test_ranks_must_agree_on_balance(ranks, stream):
    ranks.run(balance_on_one_rank, stream)


def test_balance_needs_document_ends(tmp_path):
    stream = stream_of(Source("a", write_npy(tmp_path / "a.npy", range(99))))
    with pytest.raises(TokenFileError, match="for balance=True.*a.npy.*eot_token_id"):
        PipelineLoader(stream, micro_batch_size=1, balance=True)


def balance_with(streams):
    stream, topology = streams[dist.get_rank() == 3], topology_of(dp=4)
    loader = PipelineLoader(stream, topology, micro_batch_size=1, balance=True, timeout=60)
    with pytest.raises(ExchangeError, match="from step 0 on, the document ends or .costs files"):
        next(iter(loader))


def test_ranks_compare_the_ends_of_every_phase(ranks, tmp_path):
    """One node lacks the table of a source that the last phase does not draw from."""
    streams = []
    for node in (tmp_path / "0", tmp_path / "1"):
        early = write_olmo(node / "a.npy", documents(900, 0), lengths=[9] * 100)
        late = write_olmo(node / "b.npy", documents(900, 1), lengths=[9] * 100)
        sources = [Source(p.stem, p, dtype="uint32", weight=1) for p in (early, late)]
        streams.append(
            stream_of(*sources, eot_token_id=0, phases=[Phase(5, weights={"a": 0, "b": 1})])
        )
    early.with_suffix(".csv.gz").unlink()
    ranks.run(balance_with, streams)


def fail_on_rank_2(row):
    if (dist.get_rank(), row.step) == (2, 1):
        raise KeyError("my own")


def load_with_a_failing_transform(stream):
    with PipelineLoader(stream, topology_of(pp=4), micro_batch_size=1) as loader:
        assert steps_of(loader, 1) == [0]
        with pytest.raises(TransformError if dist.get_rank() == 2 else ExchangeError) as caught:
            steps_of(loader, 1)
    return str(caught.value)


def test_an_exception_in_a_transform_reaches_every_rank_of_the_pipeline(ranks, tmp_path):
    source = Source("a", write_npy(tmp_path / "a.npy", range(99)), transforms=[fail_on_rank_2])
    for message in ranks.run(load_with_a_failing_transform, stream_of(source)):
        assert "fail_on_rank_2 of source 'a', at step 1, has raised KeyError: 'my own'" in message


def load_with_a_list_of_its_own(path):
    source = Source("a", path, transforms=[Exclude([dist.get_rank() // 3])])
    with pytest.raises(ExchangeError, match="the transforms"):
        PipelineLoader(stream_of(source), topology_of(dp=4), micro_batch_size=1)


def test_ranks_with_other_lists_do_not_start(ranks, tmp_path):
    ranks.run(load_with_a_list_of_its_own, write_megatron(tmp_path / "a", documents(99, 0)))
