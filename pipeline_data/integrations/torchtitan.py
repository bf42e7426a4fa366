"""A recipe as the data of torchtitan's `Trainer` and `Validator`. See docs/torchtitan.md."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ..errors import RecipeError
from ..parallel.pipeline_loader import PipelineLoader
from ..parallel.topology import Topology
from ..tokens.recipe import Recipe
from ..tokens.stream import TokenStream


def with_recipe(train_spec: Any, recipe: Recipe, **options: Any) -> Any:
    """A copy of a `TrainSpec` that trains on `recipe`, and validates on its validation split.

    `options` are more arguments for `PipelineLoader`, such as `ownership` and `read_threads`.
    """
    builders = _Builders(train_spec, recipe, options)
    return dataclasses.replace(
        train_spec,
        build_dataloader_fn=builders.training,
        build_validator_fn=train_spec.build_validator_fn and builders.validator,
    )


class DataLoader:
    """Yields what torchtitan takes in one forward pass: `({"input": tokens}, labels)`.

    Rows are whole, because torchtitan cuts them for CP. Its state is the same on all ranks, so a
    checkpoint loads on any layout.

    Args:
        loader: Its `micro_batch_size` is torchtitan's `local_batch_size`.
        per_step: torchtitan's steps of gradient accumulation.
        seq_len: torchtitan's. A step with rows of another length is an error.
    """

    def __init__(self, loader: PipelineLoader, per_step: int, seq_len: int | None = None) -> None:
        self.loader, self._per_step, self._seq_len = loader, per_step, seq_len

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        for micro in self.loader.micro_batches(per_step=self._per_step):
            if self._seq_len:
                _check_seq_len(self.loader.stream, micro.step, self._seq_len)
            assert micro.input_ids is not None and micro.targets is not None
            yield {"input": micro.input_ids}, micro.targets

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)


def _check_seq_len(stream: TokenStream, step: int, seq_len: int) -> None:
    if (wanted := stream.seq_len_at(step)) != seq_len:
        raise RecipeError(
            f"At step {step:,} the recipe's seq_len is {wanted:,}, but torchtitan's is "
            f"{seq_len:,}. Make them equal. For a phase that changes it, end training.steps at "
            "that phase, and resume with the new training.seq_len."
        )


@dataclasses.dataclass
class _Builders:
    spec: Any
    recipe: Recipe
    options: dict[str, Any]
    _job_config: Any = None

    def training(
        self, *, dp_world_size: int, tokenizer: Any, job_config: Any, **_: Any
    ) -> DataLoader:
        self._job_config, training = job_config, job_config.training
        self._check_delimiter(tokenizer)
        pass_rows = training.local_batch_size * dp_world_size
        rows = training.global_batch_size if training.global_batch_size > 0 else pass_rows
        stream = TokenStream(self.recipe)
        _check_seq_len(stream, training.steps - 1, training.seq_len)
        if rows != (wanted := stream.batch_size(training.steps - 1)):
            raise RecipeError(
                f"The recipe's global_batch_size is {wanted:,}, but torchtitan's is {rows:,}. "
                f"Set training.global_batch_size to {wanted}."
            )
        loader = self._loader(stream, training, dp_world_size, end_step=training.steps)
        return DataLoader(loader, per_step=rows // pass_rows, seq_len=training.seq_len)

    def validator(self, *, dp_world_size: int, job_config: Any, **arguments: Any) -> Any:
        from torchtitan.components import validate

        self._job_config, validation = job_config, job_config.validation
        # A step is one forward pass. A pass of nothing but padding would make the loss 0 / 0.
        rows = validation.local_batch_size * dp_world_size
        sizes = {"global_batch_size": rows, "seq_len": validation.seq_len, "max_seq_len": None}
        phases = tuple(dataclasses.replace(p, seq_len=None) for p in self.recipe.phases)
        recipe = dataclasses.replace(self.recipe, **sizes, batch_size_ramp=None, phases=phases)
        stream = TokenStream(recipe, split="validation")
        ours = DataLoader(self._loader(stream, validation, dp_world_size), per_step=1)
        # The validator takes no data loader as an argument, and would download one of its own.
        theirs = validate.build_text_validation_dataloader
        validate.build_text_validation_dataloader = lambda **_: ours
        try:
            return self.spec.build_validator_fn(
                dp_world_size=dp_world_size, job_config=job_config, **arguments
            )
        finally:
            validate.build_text_validation_dataloader = theirs

    def _loader(
        self, stream: TokenStream, section: Any, dp_size: int, **more: Any
    ) -> PipelineLoader:
        if dp_size != self._topology.dp_size:
            raise ValueError(
                f"torchtitan has {dp_size} DP ranks, but its parallelism settings leave "
                f"{self._topology.dp_size}. Make a PipelineLoader with your own Topology, and wrap "
                "it in this module's DataLoader."
            )
        return PipelineLoader(
            stream,
            self._topology,
            micro_batch_size=section.local_batch_size,
            context_layout="whole",
            fields=("input_ids", "targets"),
            **more | self.options,
        )

    @cached_property
    def _topology(self) -> Topology:
        """torchtitan does not hand a data loader its mesh, so this makes the same one again."""
        from torchtitan.tools.utils import device_type

        degrees = self._job_config.parallelism
        pp, tp = degrees.pipeline_parallel_degree, degrees.tensor_parallel_degree
        cp = degrees.context_parallel_degree
        shape = (pp, dist.get_world_size() // (pp * cp * tp), cp, tp)
        mesh = init_device_mesh(device_type, shape, mesh_dim_names=("pp", "dp", "cp", "tp"))
        return Topology.from_mesh(mesh)

    def _check_delimiter(self, tokenizer: Any) -> None:
        model_args = self.spec.model_args[self._job_config.model.flavor]
        eos_id = getattr(tokenizer, "eos_id", None)
        masks_documents = getattr(model_args, "attn_mask_type", None) == "block_causal"
        if masks_documents and eos_id != self.recipe.eot_token_id:
            raise RecipeError(
                f"This model finds the ends of documents by its tokenizer's eos_id, {eos_id}, but "
                f"the recipe's eot_token_id is {self.recipe.eot_token_id}. Make them equal."
            )
