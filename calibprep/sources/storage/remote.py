"""Files under an fsspec URL such as s3://bucket/photos."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from calibprep.problems import CalibprepError, DataError, UsageError
from calibprep.sources.source import is_visible
from calibprep.sources.storage.spool import Scratch
from calibprep.sources.storage.tree import ListedTree, kind_by_name
from calibprep.system.files import Opened
from calibprep.system.libraries import install_hint, require

_PACKAGE_OF_SCHEME = {
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "hf": "huggingface_hub",
    "http": "aiohttp requests",
    "https": "aiohttp requests",
    "sftp": "paramiko",
    "ssh": "paramiko",
}


def is_url(given: object) -> bool:
    return isinstance(given, str) and re.match(r"[A-Za-z][\w+:.-]+://", given) is not None


def last_part(url: str) -> str:
    return re.split("[/@]", url.split("?")[0].rstrip("/"))[-1]


def local_name(url: str) -> str:
    """A path that stands for the URL among paths, and in messages."""
    return os.path.abspath(os.sep + _without_credentials(url).rpartition("://")[2].lstrip("/"))


def open_remote(url: str) -> ListedTree:
    """A folder on a server. A file is fetched only when it is opened."""
    with _asking(url):
        filesystem, root = _connect(url)
        listing = filesystem.find(root, detail=True)
    paths = {
        path.removeprefix(root).lstrip("/") or path.rpartition("/")[2]: path for path in listing
    }
    kinds = {name: kind_by_name(name) or "other" for name in paths if is_visible(name)}

    def open_name(name: str) -> Opened:
        try:
            stream = filesystem.open(paths[name], "rb", cache_type="none")
            return stream, listing[paths[name]].get("size") or stream.size
        except MemoryError:
            raise
        except Exception as cause:  # each back end has its own kinds
            raise OSError(
                f"the request to the server failed with {type(cause).__name__}"
            ) from cause

    return ListedTree(local_name(url), kinds, open_name, is_forkable=False)


def download(url: str, scratch: Scratch) -> int:
    """Fetch one whole file, and give its size. Not every server can send a part of one."""
    with _asking(url):
        filesystem, path = _connect(url)
        streaming = {"block_size": 0} if url.startswith("http") else {}
        with filesystem.open(path, "rb", **streaming) as stream:
            return scratch.add(stream)[1]


def _connect(url: str) -> tuple[Any, str]:
    fsspec = require("fsspec", "remote", "reading a URL")
    filesystem, path = fsspec.core.url_to_fs(url)
    filesystem.invalidate_cache()
    if url.startswith(("s3://", "s3a://")):
        botocore = require("botocore.exceptions", "remote", "reading from S3")
        try:
            filesystem.info(path)
        except botocore.NoCredentialsError:  # a public bucket needs none
            filesystem, path = fsspec.core.url_to_fs(url, anon=True)
            filesystem.invalidate_cache()
        except OSError:  # the request that follows gives the better message
            pass
    return filesystem, path


@contextmanager
def _asking(url: str) -> Iterator[None]:
    shown = _without_credentials(url)
    try:
        yield
    except (CalibprepError, MemoryError):
        raise
    except ImportError as cause:
        raise UsageError(f"needs another package ({cause})", _install_hint(url), shown) from cause
    except Exception as cause:  # each back end has its own kinds
        message = f"cannot be read ({type(cause).__name__}: {str(cause).replace(url, shown)})"
        hint = "Check the URL and your credentials."
        raise DataError("unreadable", shown, message, hint) from cause


def _install_hint(url: str) -> str:
    scheme = url.partition("://")[0].lower()
    if scheme in ("s3", "s3a"):
        return install_hint("remote")
    if package := _PACKAGE_OF_SCHEME.get(scheme):
        return f"Run `pip install {package}`."
    return f"Install fsspec's back end for {scheme}."


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)
