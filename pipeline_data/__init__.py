"""The data path for pipeline-parallel language-model training.

Names are imported when they are first used, so that only those that need torch load it.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapters.base import BaseSourceAdapter as BaseSourceAdapter
    from .adapters.base import ShardableSourceAdapter as ShardableSourceAdapter
    from .adapters.base import SourceContext as SourceContext
    from .adapters.composite import SequentialSourceAdapter as SequentialSourceAdapter
    from .adapters.composite import WeightedSourceAdapter as WeightedSourceAdapter
    from .adapters.dataset import SourceDataset as SourceDataset
    from .adapters.jsonl import JsonlSourceAdapter as JsonlSourceAdapter
    from .batch.fields import Batch as Batch
    from .batch.transforms import Exclude as Exclude
    from .batch.transforms import FillInTheMiddle as FillInTheMiddle
    from .batch.transforms import MaskRepeats as MaskRepeats
    from .errors import ExchangeError as ExchangeError
    from .errors import PipelineDataError as PipelineDataError
    from .errors import RecipeError as RecipeError
    from .errors import StateError as StateError
    from .errors import TextFileError as TextFileError
    from .errors import TokenFileError as TokenFileError
    from .errors import TransformError as TransformError
    from .formats.token_file import TokenFile as TokenFile
    from .loaders.pipeline.loader import PipelineLoader as PipelineLoader
    from .loaders.pipeline.step_batch import StepBatch as StepBatch
    from .loaders.sharing import shared_stream as shared_stream
    from .loaders.transposed.loader import TransposedLoader as TransposedLoader
    from .order.permutation import Permutation as Permutation
    from .ownership import PPRankOwnedSampler as PPRankOwnedSampler
    from .ownership import mpipe_owned_micros as mpipe_owned_micros
    from .ranks.topology import Topology as Topology
    from .samplers.chunk_by_node import (
        DistributedSamplerChunkByNode as DistributedSamplerChunkByNode,
    )
    from .samplers.resumable import (
        StatelessResumableDistributedSampler as StatelessResumableDistributedSampler,
    )
    from .tokens.read_once import SAMPLES_PER_STEP as SAMPLES_PER_STEP
    from .tokens.read_once import ReadOnceDataset as ReadOnceDataset
    from .tokens.recipe import Phase as Phase
    from .tokens.recipe import Recipe as Recipe
    from .tokens.source import Source as Source
    from .tokens.stream import Locations as Locations
    from .tokens.stream import Pieces as Pieces
    from .tokens.stream import TokenStream as TokenStream
    from .tokens.tracing import Document as Document
    from .tokens.tracing import DocumentsInRows as DocumentsInRows
    from .tokens.writer import TokenWriter as TokenWriter

__version__ = "0.2.0"

_MODULE_OF = {
    "BaseSourceAdapter": "adapters.base",
    "ShardableSourceAdapter": "adapters.base",
    "SourceContext": "adapters.base",
    "SequentialSourceAdapter": "adapters.composite",
    "WeightedSourceAdapter": "adapters.composite",
    "SourceDataset": "adapters.dataset",
    "JsonlSourceAdapter": "adapters.jsonl",
    "ExchangeError": "errors",
    "PipelineDataError": "errors",
    "RecipeError": "errors",
    "StateError": "errors",
    "TextFileError": "errors",
    "TokenFileError": "errors",
    "TokenFile": "formats.token_file",
    "Permutation": "order.permutation",
    "PPRankOwnedSampler": "ownership",
    "mpipe_owned_micros": "ownership",
    "PipelineLoader": "loaders.pipeline.loader",
    "shared_stream": "loaders.sharing",
    "StepBatch": "loaders.pipeline.step_batch",
    "Topology": "ranks.topology",
    "TransposedLoader": "loaders.transposed.loader",
    "DistributedSamplerChunkByNode": "samplers.chunk_by_node",
    "StatelessResumableDistributedSampler": "samplers.resumable",
    "Exclude": "batch.transforms",
    "FillInTheMiddle": "batch.transforms",
    "MaskRepeats": "batch.transforms",
    "TransformError": "errors",
    "Batch": "batch.fields",
    "SAMPLES_PER_STEP": "tokens.read_once",
    "ReadOnceDataset": "tokens.read_once",
    "Phase": "tokens.recipe",
    "Recipe": "tokens.recipe",
    "Source": "tokens.source",
    "Locations": "tokens.stream",
    "Pieces": "tokens.stream",
    "TokenStream": "tokens.stream",
    "Document": "tokens.tracing",
    "DocumentsInRows": "tokens.tracing",
    "TokenWriter": "tokens.writer",
}

__all__ = list(_MODULE_OF)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_MODULE_OF[name]}", __name__)
    return globals().setdefault(name, getattr(module, name))
