"""Real schedules and checkpoints, in float64, against one process that uses no loader."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from pipeline_data import PipelineLoader, Source
from tests.corpora import documents, stream_of, write_npy
from tests.loaders.expected import FIELDS, assert_is_share
from tests.ranks.world import topology_of

VOCAB_SIZE, WIDTH, NUM_LAYERS, SEQ_LEN = 50, 8, 8, 8
MICRO_BATCH_SIZE, SCHEDULE_MICROS, NUM_STEPS = 2, 4, 5
IS_TORCH_2_6 = torch.__version__.startswith("2.6.")
UNSCALED = {} if IS_TORCH_2_6 else {"scale_grads": False}


class Layer(nn.Module):
    """Every layer needs the segment and the position ids, so every stage does."""

    def __init__(self, number):
        super().__init__()
        torch.manual_seed(number)
        self.tokens = nn.Embedding(VOCAB_SIZE, WIDTH) if number == 0 else nn.Identity()
        self.positions = nn.Embedding(SEQ_LEN, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB_SIZE) if number == NUM_LAYERS - 1 else nn.Identity()

    def forward(self, x, segment_ids, position_ids):
        x = self.tokens(x)
        q, k, v = self.qkv(x + self.positions(position_ids)).chunk(3, -1)
        mask = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        return self.head(x + F.scaled_dot_product_attention(q, k, v, mask).tanh())


class Stage(nn.ModuleDict):
    def __init__(self, index=0, num_stages=1):
        count = NUM_LAYERS // num_stages
        super().__init__({str(n): Layer(n) for n in range(index * count, (index + 1) * count)})
        self.double()

    def forward(self, x, segment_ids, position_ids, cu_seqlens=None):
        if cu_seqlens is not None:  # the schedule must have cut it along with the rows
            starts = (position_ids.flatten() == 0).nonzero().flatten().tolist()
            assert cu_seqlens[0].unique().tolist() == [*starts, position_ids.numel()]
        for layer in self.values():
            x = layer(x, segment_ids, position_ids)
        return x.clone()  # torch 2.6 refuses a view as a stage's output


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def gradients(model):
    return {name: parameter.grad.numpy().copy() for name, parameter in model.named_parameters()}


def train_alone(stream):
    model, history = Stage(), []
    optimizer = optimizer_of(model)
    for step in range(NUM_STEPS):
        batch = stream.batch(step)
        x, targets, *ids = (torch.from_numpy(getattr(batch, name)) for name in FIELDS)
        loss = F.cross_entropy(model(x, *ids).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        history.append((loss.item(), gradients(model)))
        optimizer.step()
    return history


def mend_torch_2_6():
    """Its schedules keep only the last of a batch of transfers, so gloo cancels the others."""

    def batch_p2p(operations, desc=None):
        works = dist.batch_isend_irecv(operations) if operations else []
        return (
            SimpleNamespace(wait=lambda: [works.pop().wait() for _ in list(works)])
            if works
            else None
        )

    pipelining.schedules._batch_p2p = batch_p2p  # noqa: SLF001


def train_in_parallel(stream, layout, schedule_name, end_step, save=None, load=None):
    if IS_TORCH_2_6:
        mend_torch_2_6()
    topology = topology_of(**layout)
    rank, size = topology.pp_rank, topology.pp_size
    indices = {
        "ScheduleInterleaved1F1B": [rank, rank + size],
        "ScheduleZBVZeroBubble": [rank, 2 * size - 1 - rank],
    }.get(schedule_name, [rank])
    num_stages = size * len(indices)
    modules = [Stage(index, num_stages) for index in indices]
    model = nn.ModuleDict({name: layer for stage in modules for name, layer in stage.items()})
    optimizer = optimizer_of(model)
    stages = [
        pipelining.PipelineStage(m, index, num_stages, torch.device("cpu"), group=topology.pp_group)
        for m, index in zip(modules, indices, strict=True)
    ]
    schedule = getattr(pipelining, schedule_name)(
        stages if len(stages) > 1 else stages[0], SCHEDULE_MICROS, summed_loss, **UNSCALED
    )
    loader = PipelineLoader(stream, topology, micro_batch_size=MICRO_BATCH_SIZE, end_step=end_step)

    def everything():
        options = dcp.state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
        model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
        return {"model": model_state, "optimizer": optimizer_state, "loader": loader}, options

    if load:
        state, options = everything()
        dcp.load(state, checkpoint_id=load)
        states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **states, options=options)
    history = {}
    for batch in loader:
        assert_is_share(batch, loader)
        optimizer.zero_grad()
        loss = torch.zeros((), dtype=torch.float64)
        for part in batch.split(SCHEDULE_MICROS):
            losses, inputs = [], [part.input_ids] * (0 in indices)
            ids = {
                name: getattr(part, name) for name in ("segment_ids", "position_ids", "cu_seqlens")
            }
            schedule.step(*inputs, target=part.targets, losses=losses, **ids)
            loss += sum(micro_loss.item() for micro_loss in losses)
        num_targets = torch.tensor(batch.num_targets)
        dist.all_reduce(loss)
        for tensor in (num_targets, *(parameter.grad for parameter in model.parameters())):
            if topology.dp_group:
                dist.all_reduce(tensor, group=topology.dp_group)
        for parameter in model.parameters():
            parameter.grad /= num_targets
        history[batch.step] = (loss / num_targets).item(), gradients(model)
        optimizer.step()
    if save:
        dcp.save(everything()[0], checkpoint_id=save)
    return history


def assert_agree(histories, expected, steps):
    for step in steps:
        expected_loss, expected_gradients = expected[step]
        names = set()
        for history in histories:
            assert list(history) == list(steps)
            loss, found = history[step]
            assert loss == pytest.approx(expected_loss, rel=1e-12)
            for name, gradient in found.items():
                assert gradient == pytest.approx(expected_gradients[name], rel=1e-9, abs=1e-12)
            names |= found.keys()
        assert names == expected_gradients.keys()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"pp": 4}, {"pp": 2, "dp": 2}], ids=["pp4", "pp2-dp2"])
@pytest.mark.parametrize(
    "schedule",
    ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B", "ScheduleZBVZeroBubble"],
)
def test_losses_and_gradients_equal_those_of_one_process(ranks, stream, layout, schedule):
    if IS_TORCH_2_6 and "ZBV" in schedule:
        pytest.skip("torch 2.6 cannot infer the shapes of stages that are laid out in a V")
    histories = ranks.run(train_in_parallel, stream, layout, schedule, NUM_STEPS)
    assert_agree(histories, train_alone(stream), range(NUM_STEPS))


@pytest.mark.slow
def test_a_checkpoint_of_pp2_dp2_resumes_on_pp4(ranks, stream, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    ranks.run(train_in_parallel, stream, {"pp": 2, "dp": 2}, "Schedule1F1B", 2, checkpoint)
    arguments = stream, {"pp": 4}, "Schedule1F1B", NUM_STEPS, None, checkpoint
    assert_agree(ranks.run(train_in_parallel, *arguments), train_alone(stream), range(2, NUM_STEPS))


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_hugging_face_model_gives_a_packed_row_the_logits_of_its_documents(tmp_path, attention):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
        attn_implementation=attention,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    source = Source("a", write_npy(tmp_path / "a", documents(500, 0)))
    stream = stream_of(source, seq_len=32, global_batch_size=2, eot_token_id=0)
    batch = next(iter(PipelineLoader(stream, micro_batch_size=2))).micro(0)
    with torch.no_grad():
        packed = model(batch.input_ids, position_ids=batch.position_ids, use_cache=False).logits
        unmasked = model(batch.input_ids, use_cache=False).logits
        texts = batch.input_ids.flatten().split(batch.cu_seqlens.diff().tolist())
        one_by_one = torch.cat([model(text[None]).logits[0] for text in texts])
    assert len(texts) > 4
    torch.testing.assert_close(packed.flatten(0, 1), one_by_one, atol=1e-4, rtol=1e-4)
    assert (unmasked.flatten(0, 1) - one_by_one).abs().max() > 0.1
