from tests.loaders.conftest import ranks, shared_world

__all__ = ["ranks", "shared_world"]
