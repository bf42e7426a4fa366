"""What every integration needs to know about a stream."""

from ..tokens.stream import TokenStream


def has_segments(stream: TokenStream) -> bool:
    """Whether a row can hold more than one segment."""
    recipe = stream.recipe
    return recipe.delimiter is not None or any(source.needs_ends for source in recipe.sources)


def has_loss_masks(stream: TokenStream) -> bool:
    return any(span.mask for span in stream.parts.corpus.all_spans)
