"""One module for each group of cases. Its `cases(setting)` measures and yields them."""

NAMES = (
    "warm",
    "cold",
    "read_once",
    "loader",
    "trainer_thread",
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
