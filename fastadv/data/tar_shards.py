"""Loads WebDataset shards by indexing their members, so that they are shuffled and resumed as a directory is."""

import json
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fastadv.data.dataset import Splits
from fastadv.data.directory_scan import IMAGE_SUFFIXES
from fastadv.data.embedded_files import EmbeddedFile
from fastadv.data.fields import LABEL_FIELDS, find_field
from fastadv.data.image_folder import LoadOptions
from fastadv.data.labeled_records import Records, load_records, merge_lone_train_split, sort_records
from fastadv.data.shard_files import drop_unused_shards, get_common_directory, group_shards
from fastadv.errors import InputError, require, summarize_error

_LABEL_EXTENSIONS = ("cls", "cls2", "class", "label")


@dataclass(frozen=True, slots=True)
class _TarMember(EmbeddedFile):
    shard: str
    name: str
    offset: int
    size: int

    def read_bytes(self) -> bytes:
        with open(self.shard, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(self.offset)
            return file.read(self.size)

    def __str__(self) -> str:
        return f"{self.shard}/{self.name}"


def _list_samples(shard: Path) -> dict[str, dict[str, _TarMember]]:
    """Map each sample's key to its members by extension. The key is a member's name up to its first dot."""
    samples: dict[str, dict[str, _TarMember]] = {}
    shard_name = str(shard)
    with tarfile.open(shard, "r:") as archive:
        for member in archive:
            base_name = member.name.rpartition("/")[2]
            stem, _, extension = base_name.partition(".")
            if member.isfile() and stem and extension:
                sample = samples.setdefault(member.name.removesuffix(f".{extension}"), {})
                require(extension.lower() not in sample, f"{shard} has two members named {member.name}.")
                sample[extension.lower()] = _TarMember(shard_name, member.name, member.offset_data, member.size)
        # tarfile takes a missing or damaged header for the end of the archive.
        end_marker = _TarMember(shard_name, "", archive.offset, tarfile.BLOCKSIZE).read_bytes()
    require(end_marker == bytes(tarfile.BLOCKSIZE), f"{shard} is truncated or damaged. Copy it again.")
    return samples


def _read_label(sample: dict[str, _TarMember], image: _TarMember) -> str:
    for extension in _LABEL_EXTENSIONS:
        if extension in sample:
            return sample[extension].read_bytes().decode().strip()
    require(
        "json" in sample,
        f"{image} has no label. A WebDataset shard pairs KEY.jpg with KEY.cls or KEY.json. "
        "Extract an archive of class directories, and give the directory.",
    )
    fields = json.loads(sample["json"].read_bytes())
    require(isinstance(fields, dict), f"{sample['json']} must hold an object with the key label.")
    label = fields[find_field(tuple(fields), LABEL_FIELDS, "label", "a shard's .json member")]
    require(isinstance(label, int | str), f"{sample['json']} has the label {label!r}. Give a class name or index.")
    return str(label)


def _iterate_images(shard: Path) -> Iterator[tuple[_TarMember, str]]:
    try:
        for key, sample in _list_samples(shard).items():
            images = [member for extension, member in sample.items() if f".{extension}".endswith(IMAGE_SUFFIXES)]
            if len(images) > 1:
                raise InputError(f"The sample {key} of {shard} has several images: {', '.join(sample)}. Keep one.")
            if images:
                label = _read_label(sample, images[0])
                require(label, f"The sample {key} of {shard} has an empty label.")
                yield images[0], label
    except InputError:
        raise
    except (tarfile.TarError, OSError, ValueError) as error:
        raise InputError(f"Cannot read {shard} as an uncompressed tar file: {summarize_error(error)}") from error


def _index_shards(shards: list[Path]) -> Records:
    records = Records()
    names = []
    for shard in shards:
        for image, label in _iterate_images(shard):
            records.paths.append(image)
            records.labels.append(label)
            names.append(image.name)
    return sort_records(records, names)


def read_tar_shards(source: Path, shards: list[Path], options: LoadOptions) -> Splits:
    shards_by_split = drop_unused_shards(merge_lone_train_split(group_shards(shards)), options)
    records_by_split = {split: _index_shards(split_shards) for split, split_shards in shards_by_split.items()}
    return load_records(source, get_common_directory(shards), records_by_split, options)
