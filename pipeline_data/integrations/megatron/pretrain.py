"""The provider of datasets that Megatron's `pretrain` takes."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from ... import _allow
from ...batch.transforms import FillInTheMiddle
from ...errors import RecipeError, StateError
from ...tokens.recipe import Recipe
from ...tokens.stream import TokenStream
from .. import _callers, _streams
from .expectations import MASKING_FLAG, Expectations, release
from .flags import batch_sizes, recipe_from_args
from .iterators import DataIterators

_STATE_FILE = "pipeline_data.json"


def provider(
    recipe: Recipe | None = None,
    *,
    cross_document_attention: bool = False,
    strict: bool = True,
    allow: str | Iterable[str] = (),
    **options: Any,
) -> Callable[..., tuple[Any, Any, None]]:
    """What `pretrain` takes in place of `train_valid_test_datasets_provider`.

    Args:
        recipe: By default `recipe_from_args` of Megatron's flags.
        cross_document_attention: Let the documents of a packed source see each other.
        strict: Whether a checkpoint whose past is not this recipe's is an error, or a warning.
        allow: More words for the recipe, which the flags cannot give.
        options: More arguments for `PipelineLoader`, such as `ownership` and `read_threads`.
    """
    options["cross_document_attention"] = cross_document_attention
    words = _allow.checked(allow)
    data: _Data | None = None

    def provide(num_samples: Any, vp_stage: int | None = None) -> tuple[Any, Any, None]:
        nonlocal data
        if data is None or not vp_stage:  # it is called for each virtual stage, and after a restart
            data = _Data(recipe, words, strict, options)
        return data.iterators(vp_stage or 0)

    provide.is_distributed = True  # type: ignore[attr-defined]
    return provide


class _Data:
    def __init__(
        self, recipe: Recipe | None, allow: tuple[str, ...], strict: bool, options: dict[str, Any]
    ) -> None:
        if release() < (0, 21):
            raise RecipeError("provider() needs megatron-core 0.21 or newer. Update it.")
        from megatron.training import global_vars

        args, config = global_vars.get_args(), global_vars.get_run_config()
        _prepare(args, config)
        expected = Expectations.of_this_run()
        assert expected
        self._config, self._expected = config, expected
        self._seq_len = config.model.transformer.max_seq_length_per_sample
        self._options = {
            "packed": expected.takes_bounds,
            "takes_data": self._takes_data(),
        } | options
        recipe, vocab_size = recipe or recipe_from_args(args), config.tokenizer.padded_vocab_size
        recipe = replace(recipe, allow=recipe.allow + allow)
        _streams.check_vocabulary(recipe.vocab_size, vocab_size)
        # Under TP, Megatron's embedding turns an id beyond the vocabulary into zeros.
        self._recipe = replace(recipe, vocab_size=recipe.vocab_size or vocab_size)
        if expected.dataset.eod_mask_loss and not recipe.ignore_boundary_targets:
            raise RecipeError(
                "--eod-mask-loss is an option of Megatron's own dataset. Set "
                "ignore_boundary_targets in the recipe, or leave the flag out."
            )
        transforms = (transform for source in recipe.sources for transform in source.transforms)
        if args.fim_data and not any(isinstance(own, FillInTheMiddle) for own in transforms):
            raise RecipeError(
                "--fim-data is an option of Megatron's own dataset. Give the recipe's sources "
                "FillInTheMiddle among their transforms, or leave the flag out."
            )
        if expected.changes_shapes(max(config.train.micro_batch_size, expected.eval_sizes[1])):
            expected.model.variable_seq_lengths = True  # the stages then tell each other the shapes
        self._training = None
        if not config.validation.skip_train:
            self._training = self._make_training(global_vars.get_train_state(), strict)
        self._validation = list(self._make_validation())

    def iterators(self, vp_stage: int) -> tuple[Any, Any, None]:
        validation = [data.iterators[vp_stage] for data in self._validation]
        return self._training and self._training.iterators[vp_stage], validation or None, None

    def _takes_data(self) -> bool:
        from megatron.core import parallel_state
        from megatron.core.transformer.multi_token_prediction import get_mtp_ranks

        ranks = dist.get_process_group_ranks(parallel_state.get_pipeline_model_parallel_group())
        takers = [ranks[0], ranks[-1], *get_mtp_ranks(ranks, self._expected.model)]
        return self._expected.takes_bounds or dist.get_rank() in takers

    def _make_training(self, progress: Any, strict: bool) -> DataIterators:
        stream = _streams.stream_for(self._recipe, self._options)
        train, step = self._config.train, progress.iteration
        end_step = max(step, train.train_iters)
        _streams.check_lasts(stream, end_step, "--train-iters or --train-samples")
        self._check_sizes(stream, step, end_step)
        state = _saved_state(self._config.checkpoint.load, step) if step else None
        if state:
            stream.resume_step(state, strict=strict)
        if strict and stream.step_at(samples=progress.consumed_train_samples) != step:
            raise StateError(
                f"The checkpoint has trained on {progress.consumed_train_samples:,} rows in "
                f"{step:,} iterations, which the recipe's batch sizes do not give. Restore them, "
                "and change them only from this iteration on."
            )
        if folder := self._config.checkpoint.save:
            # `pretrain` saves no state of its data under virtual stages, but it has callbacks.
            callbacks = _callers.variable("megatron.training.training", "callback_manager")
            callbacks.register(
                "on_checkpoint_saved",
                lambda context: _save_state(stream, folder, context.durable_iteration),
            )
        steps = {"start_step": step, "end_step": end_step}
        return DataIterators(
            stream, micro_batch_size=train.micro_batch_size, **steps, **self._options
        )

    def _check_sizes(self, stream: TokenStream, start_step: int, end_step: int) -> None:
        train = self._config.train
        theirs = batch_sizes(train.step_batch_size_schedule, train.global_batch_size, self._seq_len)
        ours = [step for step, _, _ in _streams.sizes(stream, start_step, end_step)]
        for step in sorted(s for s in {*theirs, *ours} if start_step <= s < end_step):
            size = theirs[max(first for first in theirs if first <= step)]
            if (size, self._seq_len) != (stream.batch_size(step), stream.seq_len_at(step)):
                raise RecipeError(
                    f"At step {step:,} the recipe has {stream.batch_size(step):,} rows of "
                    f"{stream.seq_len_at(step):,} tokens, but Megatron takes {size:,} of "
                    f"{self._seq_len:,}. Make --seq-length and --global-batch-size fit. For a "
                    "growing batch give --step-batch-size-schedule: Megatron ignores "
                    "--rampup-batch-size."
                )

    def _make_validation(self) -> Iterator[DataIterators]:
        settings = self._config.validation
        batch_size, micro_batch_size = self._expected.eval_sizes
        if not (settings.full_validation or settings.eval_iters):
            return
        if not any(source.has_validation for source in self._recipe.sources):
            raise RecipeError(
                "Megatron is to evaluate, but the recipe holds nothing out. Give a source "
                "validation data, or pass --eval-iters 0."
            )
        recipes = (
            _each_held_out(self._recipe) if settings.multiple_validation_sets else [self._recipe]
        )
        for recipe in recipes:
            stream = _streams.validation_stream(recipe, batch_size, self._seq_len, self._options)
            end_step = stream.schedule.end_step
            if settings.full_validation and not settings.multiple_validation_sets:
                # The same by other means: Megatron's own fails unless there is a list of sets.
                settings.full_validation, settings.eval_iters = False, end_step
            if not settings.full_validation:  # more iterations would only count rows twice
                end_step = settings.eval_iters = min(settings.eval_iters, end_step)
            yield DataIterators(
                stream, micro_batch_size=micro_batch_size, end_step=end_step, **self._options
            )


def _prepare(args: Any, config: Any) -> None:
    """Set what only says how data arrives, and refuse what would change the rows."""
    config.data.dataloader.dataloader_type = args.dataloader_type = "external"
    args.create_attention_mask_in_dataloader = False  # Megatron's attention is causal without one
    if config.data.dataset is not None:
        config.data.dataset.create_attention_mask = False
    model = config.model.transformer
    for flag, is_set in {
        "--sequence-packing-scheduler": model.sequence_packing_scheduler,
        "--dynamic-context-parallel": model.dynamic_context_parallel,
    }.items():
        if is_set:
            raise RecipeError(
                f"{flag} works only with Megatron's own datasets. Leave it out. A recipe packs its "
                f"rows itself, and {MASKING_FLAG} keeps their documents apart."
            )


def _each_held_out(recipe: Recipe) -> list[Recipe]:
    """For each source that has validation data, a recipe in which only that one has."""
    none: dict[str, Any] = {"validation_tokens": 0, "validation_fraction": 0}
    none |= {"validation_paths": None, "validation_loss_mask_paths": None}
    trained = [replace(source, **none) for source in recipe.sources if source.paths]
    return [
        replace(recipe, sources=(own, *(other for other in trained if other.name != own.name)))
        for own in recipe.sources
        if own.has_validation
    ]


def _open_state(folder: str, iteration: int, mode: str) -> Any:
    from megatron.core.msc_utils import maybe_msc
    from megatron.training.checkpointing import get_checkpoint_name

    checkpoint = get_checkpoint_name(folder, iteration, return_base_dir=True)
    return maybe_msc.open(f"{checkpoint}/{_STATE_FILE}", mode)


def _save_state(stream: TokenStream, folder: str, iteration: int) -> None:
    if dist.get_rank() == 0:
        text = json.dumps(stream.state_at(iteration))
        # Checkpoints that are not persistent lie elsewhere.
        with contextlib.suppress(FileNotFoundError), _open_state(folder, iteration, "w") as file:
            file.write(text)


def _saved_state(folder: str, iteration: int) -> dict[str, Any] | None:
    """None if the job ended before it was written, or another loader's run made the checkpoint."""
    with contextlib.suppress(FileNotFoundError), _open_state(folder, iteration, "r") as file:
        return json.loads(file.read() or "null")  # type: ignore[no-any-return]
    return None
