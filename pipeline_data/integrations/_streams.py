"""What every integration needs to know about a stream."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import RecipeError
from ..loaders.sharing import shared_stream
from ..tokens.recipe import Recipe
from ..tokens.stream import TokenStream


def stream_for(recipe: Recipe, options: Mapping[str, Any], split: str = "train") -> TokenStream:
    """For loaders with these `options`. Every rank of the job must call it."""
    return shared_stream(recipe, split=split, balance=options.get("balance", False))


def has_loss_masks(stream: TokenStream) -> bool:
    return any(span.mask for span in stream.corpus.spans)


def pads_before(stream: TokenStream, end_step: int) -> bool:
    """Whether one of those steps is filled up with rows of padding."""
    timeline, ending = stream.schedule.timeline, stream.schedule.ending
    if not ending.pads or (step := timeline.step_of(ending.num_samples)) is None:
        return False
    return step < end_step and timeline.first_sample_of(step) < ending.num_samples


def sizes(stream: TokenStream, start_step: int, end_step: int) -> list[tuple[int, int, int]]:
    """The step, batch size and `seq_len` at the first of those steps, and at each change."""
    changes = [interval.start_step for interval in stream.schedule.timeline.intervals]
    steps = [step for step in (start_step, *changes) if start_step <= step < end_step]
    return [(step, stream.batch_size(step), stream.seq_len_at(step)) for step in steps]


def validation_stream(
    recipe: Recipe, batch_size: int, seq_len: int, options: Mapping[str, Any]
) -> TokenStream:
    """The validation split, in steps of the sizes that a trainer evaluates with."""
    phases = tuple(replace(phase, seq_len=None) for phase in recipe.phases)
    recipe = replace(recipe, batch_size_ramp=None, max_seq_len=None, phases=phases)
    recipe = replace(recipe, global_batch_size=batch_size, seq_len=seq_len)
    return stream_for(recipe, options, "validation")


def check_lasts(stream: TokenStream, end_step: int, setting: str) -> None:
    if end_step > (schedule := stream.schedule).end_step:
        raise RecipeError(
            f"{setting} asks for {end_step:,} steps of the recipe, but {schedule.end_in_words()} "
            f"Or end the run {end_step - schedule.end_step:,} steps earlier."
        )


def check_vocabulary(needed: int | None, vocab_size: int | None, evidence: str = "") -> None:
    """`needed` is the recipe's `vocab_size`, unless there is other `evidence` for it."""
    if needed and vocab_size and needed > vocab_size:
        evidence = evidence or f"the recipe's vocab_size is {needed:,}"
        raise RecipeError(
            f"The model's vocabulary is too small: it has {vocab_size:,} tokens, but {evidence}. "
            "Use the model whose tokenizer made the token files. If you have added tokens to that "
            "tokenizer, enlarge the embeddings, as transformers' resize_token_embeddings does."
        )
