"""Object storage, through obstore. Every call has a total deadline."""

import contextlib
import datetime
import errno
import hashlib
import importlib.util
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from servable_lora.errors import UsageError
from servable_lora.storage import atomic, temporary
from servable_lora.storage.deadlines import DeadlineError, within
from servable_lora.storage.paths import cache_folder, make_cache_folder

ANSWER_SECONDS = 30
SLOWEST_BYTES_PER_SECOND = 100_000
OUTAGE_SECONDS = 300
"""For how long an upload tries again."""
OBJECTS_FOLDER = "objects"
"""In the cache, each version of an object that was downloaded."""
SNAPSHOTS_FOLDER = "buckets"
"""In the cache, the folders that were put together from those, as hard links."""
DOWNLOAD_NAME = re.compile(r"[0-9a-f]{24}")
"""The name of everything that we put into those two folders."""
_LIST_SECONDS = 120
_PIECE_BYTES = 2 << 20
_MOST_PARTS = 10_000  # of one upload, in S3 and in Google's storage

_URL = re.compile(r"(s3|gs)://([a-z0-9][\w.-]*)((?:/(?!\.\.?(?:/|$))[^/\x00-\x1f\x7f]+)*)/*", re.ASCII)
_OUTAGE = re.compile(r"error sending request|\b(429|50[0234]) [A-Z]")
_LIBRARIES = {"s3": ("obstore", "boto3"), "gs": ("obstore",)}
_CREDENTIALS = {
    "s3": (
        "Run `aws configure` or `aws sso login`, and name the profile in AWS_PROFILE. Or set AWS_ACCESS_KEY_ID, "
        "AWS_SECRET_ACCESS_KEY and AWS_REGION, and for another provider AWS_ENDPOINT_URL"
    ),
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}

T = TypeVar("T")


class BucketError(OSError):
    """A bucket cannot be used. The message names the cause and the remedy."""


class OutageError(BucketError):
    """The store did not answer, or said that it is unavailable for now."""


class StoredObject(NamedTuple):
    key: str
    """Its path from the top of the bucket."""
    size: int
    version: str | None
    written: float


def is_url(path: object) -> bool:
    """Whether `path` is a URL, even one that `Bucket` refuses, so that no folder named `az:` is made by mistake."""
    return isinstance(path, str) and re.match(r"[A-Za-z][A-Za-z0-9+]+://", path) is not None


def url_of(folder: Path) -> str | None:
    """Return the URL in the bucket of a folder under a `local_place`, or None for any other folder."""
    top = cache_folder() / SNAPSHOTS_FOLDER
    if not folder.is_relative_to(top):
        return None

    parts = folder.relative_to(top).parts
    if len(parts) < 3:
        return None
    _version, scheme, *names = parts
    return f"{scheme}://{'/'.join(names)}"


class Bucket:
    """A folder in a bucket, as a `Store`. A link is a small object that holds the name of its target."""

    def __init__(self, url: str, *, waits_out_outages: bool = False) -> None:
        parts = _URL.fullmatch(url)
        if parts is None:
            raise UsageError(f"{url} is not a folder in a bucket. Write s3://BUCKET/FOLDER or gs://BUCKET/FOLDER.")
        for library in _LIBRARIES[parts[1]]:
            if importlib.util.find_spec(library) is None:
                raise UsageError(f"{url} needs {library}. Install servable-lora with its `buckets` extra.")

        self._scheme = parts[1]
        self._bucket = parts[2]
        self._prefix = parts[3].lstrip("/")
        self._client: Any = None
        self._waits_out_outages = waits_out_outages

    def __str__(self) -> str:
        return f"{self._scheme}://{self._bucket}/{self._prefix}".rstrip("/")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bucket) and str(self) == str(other)

    def __truediv__(self, name: str) -> "Bucket":
        return Bucket(f"{self}/{name}", waits_out_outages=self._waits_out_outages)

    def for_uploads(self) -> "Bucket":
        """Return the same folder, for work that should outlast an outage."""
        return Bucket(str(self), waits_out_outages=True)

    def check_writable(self) -> None:
        """Try the write with which an upload begins. Some stores take plain writes, and refuse this one."""
        key = self._key(temporary.temporary_name())
        self._create(key)
        self._remove([key])

    def objects(self, name: str = "") -> dict[str, StoredObject]:
        """Return every object under the folder `name`, by its path from there."""
        start = f"{self._key(name)}/".lstrip("/")
        seconds = None if name else _LIST_SECONDS
        listed = self._call(lambda client: client.list(start or None).collect(), seconds)

        # Consoles and FUSE mounts make an empty object `FOLDER/`, which obstore lists without its slash.
        folders: set[str] = set()
        for entry in listed:
            folders.update(str(parent) for parent in PurePosixPath(entry["path"]).parents)

        objects = {}
        for entry in listed:
            stored = StoredObject(entry["path"], entry["size"], entry["e_tag"], entry["last_modified"].timestamp())
            is_folder_marker = not stored.size and stored.key in folders
            if stored.key.startswith(start) and not is_folder_marker:
                objects[stored.key.removeprefix(start)] = stored
        return objects

    def exists(self, name: str) -> bool:
        return bool(self.objects(name))

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(self._call(lambda client: client.get(self._key(name)).bytes()))
        return None

    def write(self, name: str, content: bytes) -> None:
        self._call(lambda client: client.put(self._key(name), content))

    def link(self, name: str, target: str | None) -> None:
        if target is None:
            self._call(lambda client: client.delete(self._key(name)))
        else:
            self.write(name, target.encode())

    def upload(self, folder: Path, name: str, last: Sequence[str]) -> None:
        """Publish a local folder, and send the files named in `last` at the end.

        Raises `FileExistsError` if the name is taken.
        """
        claim = self._key(name, temporary.CLAIM)
        self._create(claim)

        to_remove: list[str] = []
        try:
            if self.objects(name).keys() - {temporary.CLAIM}:
                raise FileExistsError(errno.EEXIST, "it is no longer empty")
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            for file in sorted(files, key=lambda file: last.index(file) if file in last else -1):
                key = self._key(name, file)
                source = folder / file
                to_remove.append(key)
                self._call(partial(_put, key, source), _seconds_for(source.stat().st_size))
            to_remove.clear()  # the upload is complete, so its files stay
        finally:
            self._remove([*reversed(to_remove), claim])

    def download(self, stored: StoredObject) -> Path:
        """Download an object into the cache, unless this version of it is already there, and return its path."""
        path = make_cache_folder() / OBJECTS_FOLDER / _hash((self._scheme, self._bucket, stored))
        if path.exists():
            return path

        with atomic.beside(path) as unfinished:
            with unfinished.open("wb") as file:
                file.writelines(self._pieces(stored))
            os.utime(unfinished, (stored.written, stored.written))
            atomic.move(unfinished, path)
        return path

    def snapshot(self, objects: Mapping[str, StoredObject]) -> Path:
        """Return a local folder that holds these objects. Its files never change."""
        folder = self.local_place(_hash(sorted(objects.items())))
        for name, stored in objects.items():
            downloaded = self.download(stored)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.link(downloaded, folder / name)
        return folder

    def local_place(self, version: str) -> Path:
        return cache_folder() / SNAPSHOTS_FOLDER / version / self._scheme / self._bucket / self._prefix

    def _pieces(self, stored: StoredObject) -> Iterator[Any]:
        """Yield an object in pieces. Each has its own deadline, so a stalled download of a large file fails soon."""
        options = {"if_match": stored.version} if stored.version else None
        pieces = self._call(lambda client: client.get(stored.key, options=options).stream(_PIECE_BYTES))
        while (piece := self._call(lambda _: next(pieces, None))) is not None:
            yield piece

    def _create(self, key: str) -> None:
        """Write an empty object if there is none yet. Only one writer can."""
        self._call(lambda client: client.put(key, b"", mode="create"))

    def _key(self, *names: str) -> str:
        return "/".join(filter(None, [self._prefix, *names]))

    def _remove(self, keys: Sequence[str]) -> None:
        """Delete the objects in this order. At the first failure, stop without an error."""

        def delete_all(client: Any) -> None:
            for key in keys:
                client.delete(key)

        with contextlib.suppress(OSError):
            self._call(delete_all)

    def _call(self, action: Callable[[Any], T], seconds: float | None = None) -> T:
        outage_began = None
        while True:
            try:
                return self._call_once(action, seconds)
            except OutageError:
                outage_began = outage_began or time.monotonic()
                waited = time.monotonic() - outage_began
                if not self._waits_out_outages or waited >= OUTAGE_SECONDS:
                    raise
                time.sleep(min(1 + waited / 4, 15))

    def _call_once(self, action: Callable[[Any], T], seconds: float | None) -> T:
        from obstore import exceptions

        try:
            if not self._client:
                self._client = within(ANSWER_SECONDS, self._connect)
            return within(seconds or ANSWER_SECONDS, partial(action, self._client))
        except exceptions.AlreadyExistsError:
            raise FileExistsError(errno.EEXIST, "another upload to it is running, or was interrupted") from None
        except (exceptions.BaseError, DeadlineError, FileNotFoundError, ValueError) as error:
            text = str(error).partition("\n\nDebug source")[0]
            if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in text:
                raise FileNotFoundError(errno.ENOENT, f"a file of {self} is gone") from None
            is_outage = isinstance(error, DeadlineError) or _OUTAGE.search(text)
            kind = OutageError if is_outage else BucketError
            raise kind(f"{self} cannot be used: {self._cause(error, text)}.") from None

    def _connect(self) -> Any:
        from obstore.store import from_url

        arguments = {}
        if self._scheme == "s3":
            from servable_lora.storage import aws

            try:
                arguments = aws.store_arguments()
            except aws.CredentialsError as error:
                raise BucketError(f"{self} cannot be used: {error}. {_CREDENTIALS['s3']}.") from None
        return from_url(
            f"{self._scheme}://{self._bucket}",
            client_options={"allow_http": True, "timeout": datetime.timedelta(hours=6)},
            retry_config={"max_retries": 3, "retry_timeout": datetime.timedelta(seconds=ANSWER_SECONDS / 2)},
            **arguments,
        )

    def _cause(self, error: Exception, text: str) -> str:
        if "NoSuchBucket" in text or "bucket does not exist" in text:
            return f"there is no bucket {self._bucket}. Create it, or correct its name"
        if re.search(r"\b501 [A-Z]|NotImplemented", text) or type(error).__name__ == "NotSupportedError":
            return (
                "the store lacks conditional writes, with which an upload keeps from replacing another. Write to a "
                "local folder, and copy that with the store's own tools"
            )
        if type(error).__name__ == "PreconditionError":
            return "a file changed while it was being read. Try again"
        if re.search(r"api/token|computeMetadata|security-credentials|credential file", text):
            return f"no credentials were found. {_CREDENTIALS[self._scheme]}"
        if re.search(r"\b(40[13]|301) [A-Z]|incorrectly configured region", text):
            return f"the credentials were refused, or are for another region. {_CREDENTIALS[self._scheme]}"

        summary = " ".join(text.split())[:300].rstrip(".")
        return f"{summary}. Check the network and the endpoint"


def _put(key: str, path: Path, client: Any) -> None:
    chunk_size = max(5 << 20, path.stat().st_size // _MOST_PARTS + 1)
    client.put(key, path, chunk_size=chunk_size)


def _seconds_for(size: int) -> float:
    return ANSWER_SECONDS + size / SLOWEST_BYTES_PER_SECOND


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
