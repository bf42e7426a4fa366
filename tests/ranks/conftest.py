from tests.loaders.conftest import ranks, shared_world, stream

__all__ = ["ranks", "shared_world", "stream"]
