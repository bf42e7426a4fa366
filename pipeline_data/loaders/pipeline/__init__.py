"""`PipelineLoader`: the steps of a token stream."""
