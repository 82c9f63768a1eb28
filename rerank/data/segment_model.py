"""The fitted model of a `Segmenter`, and its file.

The file is a versioned archive (`io.versioned`). Its header has the segment `labels` and the
`users`, and its arrays are the users' `segment_codes` and the fields of `SegmentModel`.
"""

import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rerank.atomic import FilePath
from rerank.data.ids import Ids, normalize_ids
from rerank.io.versioned import FileFormat
from rerank.jit import Array

FORMAT = FileFormat("audience-rerank segmenter", 1, "Segmenter")
# A shorter vector is rounding error and is not normalized, as in scikit-learn's `normalize`.
MIN_NORM = 10 * np.finfo(np.float32).eps


@dataclass(frozen=True, eq=False)
class SegmentModel:
    """A nearest-centroid classifier on the normalized sum of a user's item vectors.

    Attributes
    ----------
    item_codes : shape (item_count,)
        The `compute_id_code` of each known item, ascending.
    item_vectors : shape (item_count, dimension_count)
    centroids : shape (centroid_count, dimension_count)
    centroid_segments : shape (centroid_count,)
        The index of each centroid's segment label.
    """

    item_codes: Array
    item_vectors: Array
    centroids: Array
    centroid_segments: Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SegmentModel) and all(
            np.array_equal(array, vars(other)[name]) for name, array in vars(self).items()
        )

    __hash__ = None  # type: ignore[assignment]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], segment_count: int) -> SegmentModel:
        """Take the model from a file's `arrays`. Raise ValueError if they are inconsistent."""
        model = cls(*(arrays[field.name] for field in fields(cls)))
        codes, vectors, centroids, segments = vars(model).values()
        if not (
            codes.dtype.kind == segments.dtype.kind == "i"
            and vectors.shape == (*codes.shape, centroids.shape[1])
            and centroids.shape == (*segments.shape, vectors.shape[1])
            and 0 <= segments.min() <= segments.max() < segment_count
        ):
            raise ValueError("the arrays of the segment model do not match")
        return model

    def find_items(self, item_codes: Array) -> Array:
        """Return the index of each code in `self.item_codes`, or -1."""
        indices = self.item_codes.searchsorted(item_codes) % len(self.item_codes)
        return np.where(self.item_codes[indices] == item_codes, indices, -1)

    def assign_history(self, item_codes: Array) -> int:
        """Return the segment of a user with these items, or -1 if the model knows none of them."""
        indices = np.unique(self.find_items(item_codes))
        if len(indices := indices[indices >= 0]) == 0:
            return -1
        vector = self.item_vectors[indices].sum(axis=0) / len(indices) ** 0.5
        return int(self.assign_vectors(vector[None])[0])

    def assign_vectors(self, vectors: Array) -> Array:
        """Return the segment of each of `vectors`: a unit-norm history times `item_vectors`."""
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        products = vectors / np.where(norms < MIN_NORM, 1, norms) @ self.centroids.T
        distances = np.square(self.centroids).sum(axis=1) - 2 * products
        return np.asarray(self.centroid_segments[distances.argmin(axis=1)])


type StoredSegmenter = tuple[Ids, Array, Ids, SegmentModel]  # users, their codes, labels, model


def is_segmenter_file(source: object) -> bool:
    """Return whether `source` is the path of a versioned archive, and not of a table."""
    if not isinstance(source, str | os.PathLike) or not Path(source).expanduser().is_file():
        return False
    try:
        with zipfile.ZipFile(Path(source).expanduser()) as archive:
            return "header.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return Path(source).suffix == ".npz"  # reading it reports the damage


def write_segmenter_file(segmenter: StoredSegmenter, path: FilePath) -> None:
    """Write the file atomically. Ids and labels that are not integers are stored as text."""
    users, codes, labels, model = segmenter
    header = {
        name: (ids if ids.dtype.kind in "iu" else normalize_ids(ids)).tolist()
        for name, ids in (("users", users), ("labels", labels))
    }
    FORMAT.write(header, {"segment_codes": codes, **vars(model)}, path)


def read_segmenter_file(path: FilePath) -> StoredSegmenter:
    """Read a file that `write_segmenter_file` wrote."""
    return FORMAT.read(path, _parse_file)


def _parse_file(header: dict[str, Any], arrays: Mapping[str, Array]) -> StoredSegmenter:
    users, labels = pd.Index(header["users"]), pd.Index(header["labels"])
    codes = arrays["segment_codes"].astype(np.intp, casting="same_kind")
    if codes.shape != users.shape or not 0 <= codes.min() <= codes.max() < len(labels):
        raise ValueError("the segment codes do not match the header")
    return users, codes, labels, SegmentModel.from_arrays(arrays, len(labels))
