"""Image files that are stored inside another file."""

from abc import ABC, abstractmethod
from pathlib import Path


class EmbeddedFile(ABC):
    """A member of a tar file, or a cell of a table. It is accepted wherever an image file's path is."""

    __slots__ = ()

    @abstractmethod
    def read_bytes(self) -> bytes: ...

    @abstractmethod
    def __str__(self) -> str:
        """Return the container's path, a slash, and the name of the file inside it."""


ImagePath = str | EmbeddedFile


def read_file(path: ImagePath) -> bytes:
    return path.read_bytes() if isinstance(path, EmbeddedFile) else Path(path).read_bytes()
