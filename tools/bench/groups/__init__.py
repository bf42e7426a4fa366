"""One module for each group of cases. Its `cases(setting)` measures and yields them."""

NAMES = (
    "loader",
    "trainer_thread",
    "cold",
    "batch",
    "read_once",
    "packing",
    "documents",
    "transforms",
    "long_context",
    "scale",
    "start",
    "samplers",
    "pipeline",
    "remote",
    "tokenize",
)
