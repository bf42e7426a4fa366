"""The errors of pipeline_data. Each names its cause and, where there is one, the cure."""


class PipelineDataError(Exception):
    """The base of the errors below."""


class TokenFileError(PipelineDataError, ValueError):
    """A token file is missing, foreign, damaged or changed."""


class TextFileError(PipelineDataError, ValueError):
    """A file of text or JSON Lines is missing, foreign, damaged or changed."""


class RecipeError(PipelineDataError, ValueError):
    """A recipe contradicts itself, its files or the parallel layout."""


class TransformError(PipelineDataError):
    """A function among a source's transforms has raised, or has made a row that is not sound."""


class StateError(PipelineDataError, ValueError):
    """A saved state does not belong to what it is loaded into."""


class ExchangeError(PipelineDataError):
    """Ranks disagree, or another rank has failed, left or not answered in time."""
