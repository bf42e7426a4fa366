"""The names in a folder of a bucket, from a server that may throttle, stop early or never stop."""

from ...errors import TokenFileError
from ..store import Kind
from .clients import Client
from .failures import Cause, Failure, failure_of

_PAGE_OBJECTS, _AZURE_PAGE_OBJECTS = 1000, 5000


def list_folder(folder: str, client: Client, key: str) -> dict[str, Kind]:
    """obstore gives a folder only whole. So `client` must itself retry a page that fails."""
    page = _AZURE_PAGE_OBJECTS if folder.startswith("az") else _PAGE_OBJECTS
    to_find = _first_objects(client, key, page + 1)
    found = client.list_with_delimiter(key or None)
    listing = {prefix.rpartition("/")[2]: Kind.FOLDER for prefix in found["common_prefixes"]}
    for meta in found["objects"]:
        if meta["path"] == key:  # the folder's own marker
            continue
        name = meta["path"].rpartition("/")[2]
        if listing.setdefault(name, Kind.FILE) is Kind.FOLDER and meta["size"]:
            raise TokenFileError(
                f"{folder}/{name} is both an object and a prefix of others. Rename one of them."
            )
    # A page that is no listing, such as a proxy's, passes for the last one. So ask what follows.
    if to_find is None or len(to_find) > page:
        # "0" sorts right after "/", and so after everything in a folder.
        ends = [m["path"] for m in found["objects"]] + [f"{p}0" for p in found["common_prefixes"]]
        following = client.list(key or None, offset=max(ends, default=None), chunk_size=1)
        to_find = [meta["path"] for meta in next(iter(following), ())]
    for path in to_find:
        name = path.removeprefix(key).lstrip("/").partition("/")[0]
        if name and name not in listing:
            raise Failure(Cause.PASSING, "a listing that ends early")
    return listing


def _first_objects(client: Client, key: str, count: int) -> list[str] | None:
    """At any depth. With more than a page of them, it shows whether the server turns its pages."""
    try:
        found = next(iter(client.list(key or None, chunk_size=count)), [])
    except Exception as error:
        if failure_of(error).cause is Cause.BAD_NAME:  # perhaps in a folder that is never entered
            return None
        raise
    paths = [meta["path"] for meta in found]
    # An object has the same path as the marker of a folder with its name.
    if len(paths) == count and len({(meta["path"], meta["size"]) for meta in found}) < count:
        raise Failure(Cause.ENDLESS_LISTING)
    return paths
