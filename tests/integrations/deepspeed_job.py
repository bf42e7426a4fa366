"""One of four ranks of the manual's example for DeepSpeed: a run, resumed on another layout."""

import sys
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from pipeline_data import Recipe, RecipeError, TokenStream
from tests.integrations.support import NUM_LAYERS, Weights, example

LEARNING_RATE = 0.5
NAMES = {"torch": torch, "F": F}
exec(example("reference/trainers.md", "model.py"), NAMES)


class Layer(Weights):
    def forward(self, inputs):
        x, position_ids = self.tokens(inputs[0]), inputs[1]
        mask = NAMES["attention_mask"](position_ids)
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), mask).tanh()
        return self.head(x) if self.is_last else (x, position_ids)


def train(num_stages, num_steps, checkpoint=None, batch_size=8):
    import deepspeed

    layers = [deepspeed.pipe.LayerSpec(Layer, number) for number in range(NUM_LAYERS)]
    model = deepspeed.PipelineModule(
        layers, num_stages, loss_fn=NAMES["loss_fn"], partition_method="uniform"
    )
    config = {"train_batch_size": batch_size, "train_micro_batch_size_per_gpu": 2}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=LEARNING_RATE),
        config=config | {"gradient_clipping": 0},
    )
    losses, train_batch = [], engine.train_batch
    engine.train_batch = lambda data: losses.append(train_batch(data).item())
    # DeepSpeed cannot deal an optimizer's state out to other stages. This one has none.
    engine.load_checkpoint = partial(engine.load_checkpoint, load_optimizer_states=False)
    names = {"engine": engine, "num_steps": num_steps, "checkpoint": checkpoint}
    names["stream"] = TokenStream(Recipe.from_toml("recipe.toml"))
    try:
        exec(example("guide.md", "train_deepspeed.py", most_lines=14), NAMES | names)
    except RecipeError as error:
        return str(error)
    return losses, model.state_dict()


if __name__ == "__main__":
    import deepspeed.comm.torch

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would be compiled first
    deepspeed.init_distributed("gloo")
    found = [train(4, 3), train(2, 5, "checkpoints"), train(2, 1, batch_size=4)]
    torch.save(found, f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()
