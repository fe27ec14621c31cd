"""The immutable, finite, ordered view that every source becomes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, overload

import numpy as np

from jaxdata._core import labels
from jaxdata._core.cache.folder import local_folder
from jaxdata._core.cache.policy import prepare
from jaxdata._core.errors import (
    StrPath,
    advise,
    one_of,
    optional_number,
    printable,
    unknown,
    whole_number,
)
from jaxdata._core.fields import Batch, Example, Field, check_fields, examples
from jaxdata._core.rows import Rows, grouped
from jaxdata._core.source import ANY_SHAPE, Source
from jaxdata._core.stream.batches import Batches, Pass
from jaxdata._core.stream.buckets import Edges, bucket_views, bucketed_plan
from jaxdata._core.stream.order import Blocks, derive_key
from jaxdata._core.stream.plan import BatchTransform, Plan, Transform
from jaxdata._core.stream.sampling.part import Member, Part
from jaxdata._core.stream.sampling.weights import cumulative_weights
from jaxdata._core.stream.stream import Stream, shard_slots
from jaxdata._core.transforms.builtin import traits
from jaxdata._core.transforms.cache import cache_view
from jaxdata._core.transforms.concat import Concatenated, check_alike
from jaxdata._core.transforms.drop_damaged import readable_rows
from jaxdata._core.transforms.explode import Exploded
from jaxdata._core.transforms.filter import passing_rows
from jaxdata._core.transforms.leaks import check_splittable
from jaxdata._core.transforms.map import BatchMapped, Mapped
from jaxdata._core.transforms.pack import Packed
from jaxdata._core.transforms.pad import Padded
from jaxdata._core.transforms.user_source import user_source
from jaxdata._core.transforms.windows import Windows
from jaxdata._core.transforms.with_columns import WithColumns
from jaxdata._core.view import View


@dataclasses.dataclass(frozen=True)
class Info:
    """Where a dataset comes from. Anything unknown is empty.

    Attributes:
        name: The TFDS name, or the path that was read.
        version: The TFDS version.
        split: The split expression that was loaded.
        description: What the data is.
        citation: How to cite it.
        homepage: Where it is published.
        splits: Rows in each split of the TFDS dataset.
        supervised_keys: The (input, target) fields that the dataset suggests.
    """

    name: str = ""
    version: str = ""
    split: str = ""
    description: str = ""
    citation: str = ""
    homepage: str = ""
    splits: Mapping[str, int] = dataclasses.field(default_factory=dict)
    supervised_keys: tuple[str, str] | None = None


class Dataset:
    """Rows with named fields, in file order. Methods return new views and copy no data.

    Args:
        source: Anything with `__len__` and a `__getitem__` that gives a dict or `(X, y)`, such as
            a PyTorch or Grain dataset. Or, to read many rows at once, an object with `__len__`, a
            `spec` of `{name: Field}`, and `read(indices, fields)` that returns `{name: array}`
            with one row per index.
        spec: Fields to declare rather than infer, such as a length that varies or class names.
        thread_safe: Whether several threads may read the source at once. Otherwise they take turns.

    The fields of a source with `__getitem__` are learnt from eight rows, and every result is
    checked against them. One row is read twice on opening, and a difference raises. Each worker
    process reads a copy of its own.

    Example:
        >>> ds = jd.Dataset([{"x": 1.5, "label": 0}, {"x": 2.5, "label": 1}])
        >>> ds
        Dataset(2 rows; x: float64[], label: int64[])
        >>> float(ds[1]["x"]), len(ds[:1])
        (2.5, 1)
    """

    def __init__(
        self, source: Any, *, spec: Mapping[str, Field] | None = None, thread_safe: bool = False
    ) -> None:
        if isinstance(source, Dataset):
            spec, thread_safe = {**source.spec, **(spec or {})}, True
        source = source if isinstance(source, Source) else user_source(source, spec, thread_safe)
        if "_mask" in source.spec:
            raise ValueError(
                "The name '_mask' is reserved for padding. Rename the field; to leave rows out, "
                "index with the mask: ds[mask]."
            )
        self._view = View(source, range(len(source)), check_fields(source.spec, source.spec))
        self._info = Info()

    @classmethod
    def _of(cls, view: View, info: Info) -> "Dataset":
        dataset = cls.__new__(cls)
        dataset._view, dataset._info = view, info
        return dataset

    def _with(self, view: View) -> "Dataset":
        return self._of(view, self._info)

    def _take(self, positions: Rows) -> "Dataset":
        return self._with(self._view.take(positions))

    def _derive(self, source: Source) -> "Dataset":
        return self._with(Dataset(source)._view)

    @property
    def spec(self) -> dict[str, Field]:
        """Each field's shape, dtype and class names.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> ds.spec
            {'x': int64[]}
        """
        return dict(self._view.spec)

    @property
    def info(self) -> Info:
        """The name, description and citation."""
        return self._info

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator[Example]:
        prepare(self._view, "look")
        for batch in self._view.chunks(ANY_SHAPE):
            yield from examples(batch)

    @overload
    def __getitem__(self, index: int | np.integer) -> Example: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Dataset": ...
    def __getitem__(self, index: Any) -> "Example | Dataset":
        """One example for an integer; a Dataset for a slice, indices or a boolean mask."""
        if isinstance(index, slice):
            return self._take(range(len(self))[index])
        if isinstance(index, str):
            raise TypeError(f"A Dataset is indexed by row. For a field, use column({index!r}).")
        chosen, length = np.asarray(index), len(self)
        if chosen.dtype == bool:
            if chosen.shape != (length,):
                raise ValueError(f"A mask needs shape ({length},), got {chosen.shape}.")
            return self._take(np.flatnonzero(chosen))
        if chosen.ndim > 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise TypeError(f"Expected a row number, slice, indices or mask, got {index!r:.80}.")
        for row in chosen[(chosen < -length) | (chosen >= length)]:
            raise IndexError(f"Row {row} is outside this dataset of {length} rows.")
        positions = chosen.astype(np.int64).reshape(-1) % max(length, 1)
        if chosen.ndim:
            return self._take(positions)
        return examples(self._view.read(positions, ANY_SHAPE))[0]

    def __repr__(self) -> str:
        source = self._view.source
        parts = [
            self._title,
            f"{len(self):,} rows",
            source.summary if len(self) == len(source) else "",
        ]
        return (
            f"Dataset({printable(', '.join(filter(None, parts)))}; {self._view.describe_fields()})"
        )

    @property
    def _title(self) -> str:
        return f"{self._info.name} {self._info.split}".strip()

    def column(self, name: str) -> np.ndarray:
        """One field of every row, reading no other.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> ds[::2].column("x")
            array([10, 12, 14])
        """
        if name not in self._view.spec:
            raise ValueError(unknown("field", name, self._view.fields))
        return self.select(name).to_arrays()[name]

    def to_arrays(self) -> Batch:
        """Every field of every row, in memory.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13], "label": [0, 0, 1, 0]})
            >>> ds[:2].to_arrays()
            {'x': array([10, 11]), 'label': array([0, 0])}
        """
        view = self._view
        view.source.check_batchable(view.fields)
        prepare(view, "pass")
        return view.read_all()

    def select(self, *fields: str) -> "Dataset":
        """Only these fields. The name of a nested group, such as "objects", keeps its members.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13], "label": [0, 0, 1, 0]})
            >>> ds.select("label")
            Dataset(4 rows; label: int64[])
        """
        if len(fields) == 1 and isinstance(fields[0], list | tuple):
            fields = tuple(fields[0])
        return self._with(self._view.select(check_fields(fields, self._view.spec)))

    def _keys(self, name: str) -> np.ndarray:
        if not isinstance(name, str):
            raise TypeError(
                f"Give a field's name, not {type(name).__name__}. To use values of your own, add "
                "them first: ds.with_columns(key=values)."
            )
        field = self._view.spec.get(name)
        if field and field.shape not in ((), (1,)):
            raise ValueError(f"{name!r} is {field}; this needs one value per row.")
        if field and field.kind == "json":
            raise ValueError(
                f"{name!r} is a JSON field, whose values can't be compared. Use filter, or make a "
                "field of numbers or text from it with map."
            )
        return self.column(name).reshape(-1)

    def where(self, conditions: Mapping[str, Any] | None = None, /, **named: Any) -> "Dataset":
        """The rows where each field has the value, class name, or one of the values given.

        Names that are no keywords go in a mapping: `ds.where({"image/class": ["cat", "dog"]})`.

        Raises:
            ValueError: A value occurs in no row, or no row meets every condition.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13], "label": [0, 0, 1, 0]})
            >>> ds.where(label=0).column("x")
            array([10, 11, 13])
        """
        if not isinstance(conditions, Mapping | None) or not (conditions or named):
            raise TypeError(
                "where needs conditions such as where(label=2). For other tests, index with a "
                "mask: ds[ds.column('age') > 30]."
            )
        kept = np.ones(len(self), bool)
        for name, wanted in [*(conditions or {}).items(), *named.items()]:
            kept &= labels.matching(self._keys(name), wanted, name, self.spec[name])
        if not kept.any():
            raise ValueError("Each value given to where occurs, but no row meets every condition.")
        return self._take(np.flatnonzero(kept))

    def filter(self, fn: Callable[[Any], Any], batched: bool = False) -> "Dataset":
        """The rows for which `fn(example)` is true, decided now in one pass.

        With `batched`, `fn(batch)` gives one bool per row. The pass reads every field, so to test
        only a few, index with a mask: `ds[ds.column("age") > 30]`. The function sees class
        ids; to choose by name, use `where`.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> ds.filter(lambda row: row["x"] % 2 == 1).column("x")
            array([11, 13])
        """
        return self._take(passing_rows(self._view, fn, batched))

    def drop_damaged(self) -> "Dataset":
        """The rows that can be read, from one pass. A warning names each fault and its place.

        A file that can't be opened or read still raises, since its rows may be undamaged.

        Example:
            >>> paths = jd.write_tfrecords(jd.from_arrays({"x": [1, 2, 3]}), "rows")
            >>> len(jd.from_tfrecords(paths).drop_damaged())
            3
        """
        return self._take(readable_rows(self._view))

    def with_columns(self, columns: Mapping[str, Any] | None = None, /, **named: Any) -> "Dataset":
        """Add or replace fields with arrays or lists of one value per row, reading no other.

        Class ids that replace a class field keep its names; a pandas categorical brings its own.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> ds.with_columns(id=np.arange(len(ds)))
            Dataset(5 rows; x: int64[], id: int64[])
        """
        given = {} if columns is None else columns  # a data frame has no truth value
        return self._derive(WithColumns(self._view, {**given, **named}))

    def groups(self, field: str) -> dict[Any, "Dataset"]:
        """`{value: the rows that have it}`, by ascending value, from one pass over the field.

        Rows without a label are under the key -1.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13], "label": [0, 0, 1, 0]})
            >>> {label: len(part) for label, part in ds.groups("label").items()}
            {0: 3, 1: 1}
        """
        return {value: self._take(positions) for value, positions in grouped(self._groups(field))}

    def _groups(self, field: str) -> np.ndarray:
        keys = self._keys(field)
        if keys.dtype.kind in "fmM" and np.isnan(keys).any():
            raise ValueError(
                f"{self._view.locate(int(np.isnan(keys).argmax()))}: {field!r} is missing (NaN), "
                "so the row has no group. Drop such rows with a mask first."
            )
        return keys

    def split(
        self,
        fractions: Sequence[float],
        seed: int = 0,
        stratify: str | None = None,
        *,
        group: str | None = None,
    ) -> list["Dataset"]:
        """Random disjoint parts that cover the whole, each in file order.

        Args:
            fractions: Each part's share; they sum to 1.
            seed: Decides the parts.
            stratify: A field whose every value is shared out in those fractions, to within a row.
            group: A field, such as a patient's id, whose rows of one value all go to one part.
                The fractions, and `stratify`, then hold as nearly as whole groups allow.

        Raises:
            ValueError: Without `group`, rows repeat or are windows that overlap.

        Example:
            >>> ds = jd.from_arrays({"label": np.arange(100) % 2})
            >>> train, test = ds.split([0.8, 0.2], stratify="label")
            >>> len(train), np.bincount(test.column("label"))
            (80, array([10, 10]))
        """
        strata = None if stratify is None else self._keys(stratify)
        self._view.require_rows("split")
        groups = None if group is None else self._groups(group)
        if groups is None:
            check_splittable([self._view])
        parts = labels.split_rows(
            len(self), fractions, whole_number("seed", seed, 0), strata, groups
        )
        return [self._take(positions) for positions in parts]

    def class_weights(
        self, field: str = "label", weights: str | Mapping[Any, float] = "balanced"
    ) -> np.ndarray:
        """One weight per class, for `preprocess.class_weight`.

        Args:
            field: The class field.
            weights: "balanced" is rows / (classes x the class's rows), as in scikit-learn, over
                the classes present. A mapping gives weights by class id or name. Other classes
                get 1.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13], "label": [0, 0, 1, 0]})
            >>> ds.class_weights().round(2)
            array([0.67, 2.  ])
        """
        return labels.class_weights(self._keys(field), weights, field, self.spec[field])

    def map(
        self,
        fn: Callable[[Example], Example],
        *,
        spec: Mapping[str, Field] | None = None,
        batched: bool = False,
    ) -> "Dataset":
        """Apply a deterministic function to each example, lazily, on the reading threads.

        The new fields are learnt from a few rows and every result is checked against them;
        `spec` declares fields instead. With `batched`, `fn` takes a batch and returns arrays or
        lists of one value per row, and must treat its rows independently. For random changes use
        `stream(transform=)`.

        The fields are learnt from 4 rows, or 32 with `batched`. Which rows share a call depends on
        what is being read.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> ds.map(lambda row: {"half": row["x"] / 2}).column("half")
            array([5. , 5.5, 6. , 6.5, 7. ])
        """
        batched = batched or traits(fn).takes_batches
        return self._derive((BatchMapped if batched else Mapped)(self._view, fn, spec or {}))

    def pad(
        self,
        lengths: Mapping[str, int | Sequence[int]],
        truncate: bool = False,
        *,
        value: Any = None,
        side: str = "right",
    ) -> "Dataset":
        """Give variable-length fields a fixed length, and add `<field>_length` for each.

        A `<field>_loss_mask` is padded with its field. A later `map` or stream transform of yours
        sees the padding, and must keep `<field>_length` right; so change lengths before you pad.

        Args:
            lengths: By field or group. A field with several varying axes takes one for each.
            truncate: Whether a longer value loses its end, instead of raising.
            value: What to pad with, or a mapping of that by field. By default numbers get 0,
                labels -1 and text empty text.
            side: "left" pads before the values, and adds `<field>_mask`, True on the real ones.

        Example:
            >>> ds = jd.from_arrays({"tokens": [[1, 2, 3], [4], [5, 6]]})
            >>> batch = ds.pad({"tokens": 3}).to_arrays()
            >>> batch["tokens"].tolist(), batch["tokens_length"].tolist()
            ([[1, 2, 3], [4, 0, 0], [5, 6, 0]], [3, 1, 2])
        """
        return self._derive(Padded(self._view, lengths, truncate, value, side))

    def pack(
        self,
        lengths: Mapping[str, int],
        method: str = "best_fit",
        overflow: str = "error",
        max_segments: int | None = None,
        seed: int | None = None,
        *,
        keep: Sequence[str] = (),
    ) -> "Dataset":
        """Put several examples in each row of a fixed length, padded with 0.

        Each named field comes with `<field>_segment_ids` (from 1; 0 is padding) and
        `<field>_positions` (from 0 in each segment). A `<field>_loss_mask` is packed with it.
        Integers become int32, other fields are left out, and the rows are the same every epoch.

        An empty example raises; drop those with `filter`. Fields that are split or concatenated
        must be equally long. Leaving behind Hugging Face's `labels`, or the mask of rows that are
        padded already, raises.

        The packing plan is kept in the shared cache when the data is in files or in a cache. Over
        arrays, an uncached `map` or a source of your own, it is made again in each run, with a pass
        over the data.

        Args:
            lengths: Such as `{"tokens": 1024}`. An example goes only where all its fields fit.
            method: "best_fit" (best fit decreasing) keeps examples whole. "concatenate" lays them
                end to end, cuts at the length and pads the last row; each piece is a segment.
            overflow: For "best_fit": an example that is too long is an "error", is left out
                ("drop"), is cut off ("truncate"), or is "split" at multiples of the length into
                segments of their own. A warning counts what is lost.
            max_segments: The most segments in a row.
            seed: Shuffles the examples first, which changes what shares a row.
            keep: Fields with one value for each example, such as a score. They gain an axis of
                `max_segments`, or else of the length, on which segment `i` has its value at
                `i - 1`. The rest is padded as by `pad`.

        Example:
            >>> ds = jd.from_arrays({"tokens": [[1, 2, 3], [4], [5, 6]]})
            >>> batch = ds.pack({"tokens": 4}).to_arrays()
            >>> batch["tokens"].tolist(), batch["tokens_segment_ids"].tolist()
            ([[1, 2, 3, 4], [5, 6, 0, 0]], [[1, 1, 1, 2], [1, 1, 0, 0]])
        """
        return self._derive(Packed(self._view, lengths, method, overflow, max_segments, seed, keep))

    def explode(self, field: str) -> "Dataset":
        """A row for each item of a sequence field or group, such as the "steps" of an episode.

        Other fields repeat. `<field>_parent` is the row that an item came from, and
        `<field>_index` its place there.

        Example:
            >>> ds = jd.from_arrays({"tokens": [[1, 2, 3], [4], [5, 6]]})
            >>> items = ds.explode("tokens")
            >>> items.column("tokens"), items.column("tokens_parent")
            (array([1, 2, 3, 4, 5, 6]), array([0, 0, 0, 1, 2, 2]))
        """
        return self._derive(Exploded(self._view, field))

    def windows(
        self, offsets: Mapping[str, Any], by: str | None = None, edge: str = "drop", stride: int = 1
    ) -> "Dataset":
        """Give fields a leading axis with the values of neighbouring rows.

        Offsets count rows of the dataset as it is, so those must be in order and, within a run,
        evenly spaced. Slices, strides and whole episodes are. A shuffle is not, nor is what a
        random `split`, `filter`, `where` or `drop_damaged` leaves. If the rows are true neighbours
        all the same, as after sorting by time, say so with `jaxdata.concat([ds])`.

        To cut long recordings into crops, use
        `ds.explode("audio").windows({"audio": range(16_000)}, stride=4000)`.

        Args:
            offsets: By field or group, as in `{"action": range(4)}`. `{"X": ("temp", range(-24,
                0))}` makes a new field, and a single offset adds no axis. Other fields are the
                row's own.
            by: A field whose runs of equal values no window leaves. After `explode`, the default is
                the parent. A value that comes again after its run has ended raises.
            edge: At a run's ends, "drop" the row, or "repeat" the end row and add `<name>_mask`,
                which is false on the repeats.
            stride: Take every so many rows of each run.

        Raises:
            ValueError: The rows are out of order, or a run has gaps.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> batch = ds.windows({"past": ("x", [-2, -1])}).to_arrays()
            >>> batch["past"].tolist(), batch["x"].tolist()
            ([[10, 11], [11, 12], [12, 13]], [12, 13, 14])
        """
        keys = None if by is None else (by, self._groups(by))
        return self._derive(Windows(self._view, offsets, keys, edge, stride))

    def cache(
        self,
        path: StrPath | None = None,
        *,
        version: str | int | None = None,
        processes: int | None = None,
        executor: Executor | None = None,
        jpeg_quality: int | None = None,
    ) -> "Dataset":
        """The same rows, decoded now into memory-mapped columns.

        Args:
            path: A folder to keep them in between runs, where a killed build carries on. They are
                built anew when the data or a mapped function changes. Without it, the results of
                `map` last only as long as the dataset.
            version: Your name for what the mapped functions or your own source do. It stands in for
                their digest, so change it with them. Required where they can't be digested.
            processes: Build it in this many worker processes instead of on threads.
            executor: Or build it on this, such as Dask's. Its workers must see `path`.
            jpeg_quality: Keep uint8 images as JPEGs of this quality, from 1 to 100: a far smaller
                cache, with slightly different pixels. Masks stay exact.

        What an entry at `path` is known by:
            - Arrays and tables by every value, an earlier cache by its checksums, and a local file
              by its bytes, which are read again only when its size, times or inode change. Pictures
              that a table only names by their paths are not covered, so give a `version`.
            - Your function by its syntax tree, or its bytecode where there is no source. A counter
              or log that it only adds to, as in `calls += 1`, doesn't count. One that it also
              reads, such as a dict of remembered results, counts as it is now.
            - An installed function by its name and arguments, and by its results for 32 sampled
              rows, or 256 with `batched`.
            - An entry from 0.1 or 0.2 needs no `version`, and is never written to. The digest that
              first opens it is noted in the shared cache, so later changes are seen.

        Large builds:
            - A build carries on from the rows that pass their checksums. An edited function starts
              afresh; with `version` it carries on, provided that 32 written rows come out the same.
              A build that is never finished leaves a `.partial` folder, which you can delete.
            - Workers need jaxdata, and give the same files as threads. If sampled rows show that
              they missed a changed global, the cache is deleted and the call raises.
            - For Dask, pass `executor=client.get_executor()`. The dataset is pickled once, into
              `path`. Up to 256 jobs are under way. Each returns up to 4 MiB, which the caller
              appends in order, so its network and disk are the limit.

        JPEGs:
            They have half-size chroma. Only uint8 fields of kind "image" are encoded. Fields whose
            name holds mask, seg, label, annot or the like keep their pixels, and so do grey fields
            beside colour ones, and fields of 64 values or fewer beside richer ones.

        A loader's own cache:
            It is built by the first stream, or the first pass over an eighth of the rows; under
            `Blocks`, only with `cache=True`. A view of under half of its source caches only its own
            rows. So does a larger one, when the whole is too large or has a damaged row outside the
            view. After four such views, the whole source is cached if it fits.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> squares = ds.map(lambda row: {"x": row["x"] ** 2}).cache("squares", version=1)
            >>> squares.column("x")
            array([100, 121, 144, 169, 196])
        """
        if not isinstance(version, str | int | None):
            raise TypeError(f"version must be text or a whole number, got {version!r:.80}.")
        folder = local_folder(path)
        if isinstance(executor, type) or not (executor is None or hasattr(executor, "submit")):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor instance, got {executor!r:.80}."
            )
        if executor and (processes or path is None):
            raise ValueError("executor= needs a path that its workers share, and no processes=.")
        workers = executor or optional_number("processes", processes, 0) or 0

        def cache(view: View) -> View:
            return cache_view(view, folder, self._title or "dataset", version, workers)

        if jpeg_quality is None:
            return self._with(cache(self._view))
        from jaxdata._images.jpeg_cache import cache_as_jpeg

        return self._with(cache_as_jpeg(self._view, jpeg_quality, cache))

    def batches(
        self,
        n: int,
        remainder: str = "keep",
        shard: tuple[int, int] | None = None,
        *,
        buckets: Edges | None = None,
        processes: int | None = None,
    ) -> Batches:
        """One ordered pass in batches of `n`; it has a `len` and can be iterated again.

        Args:
            n: Rows in a batch, over all hosts.
            remainder: "keep" a short last batch, "drop" it, or "pad" it with a repeat of a real
                row and add `_mask`, True for real rows, to every batch.
            shard: `(index, count)` gives one host's contiguous rows of each batch.
            buckets: As for `stream`. The buckets come one after another, each with a remainder.
            processes: As for `stream`. Each pass starts its own.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> [batch["x"].tolist() for batch in ds.batches(2)]
            [[10, 11], [12, 13], [14]]
        """
        n = whole_number("Batch size", n)
        one_of("remainder", remainder, ("keep", "pad", "drop"))
        slots, processes = shard_slots(n, shard), optional_number("processes", processes, 0) or 0
        views = [self._view]
        if buckets is not None and len(self):
            views = bucket_views(self._view, buckets)
        batches = Batches(
            [
                Pass(
                    view,
                    Part(Member(view), 0, False),
                    n,
                    remainder=remainder,
                    slots=slots,
                    processes=processes,
                )
                for view in views
            ]
        )
        if len(self) and not len(batches):
            advise(
                f'remainder="drop" drops all {len(self):,} rows, as they do not fill a batch of '
                f'{n:,}. Use a smaller batch, or remainder="pad".'
            )
        return batches

    def stream(
        self,
        n: int,
        *,
        seed: int = 0,
        shuffle: bool | Blocks = True,
        transform: Transform | None = None,
        shard: tuple[int, int] | None = None,
        threads: int | None = None,
        buckets: Edges | None = None,
        batch_transform: BatchTransform | None = None,
        processes: int | None = None,
        weights: Any = None,
        damaged: str = "error",
    ) -> Stream:
        """Endless batches of `n` rows, in which every row comes once an epoch.

        Args:
            n: Rows in a batch, over all hosts.
            seed: Decides the order and the transform's randomness.
            shuffle: True for a fresh permutation each epoch, False for file order, or `Blocks`.
            transform: `transform(example, rng)`, with a NumPy generator keyed by seed and position.
                The generator's bits are fixed for good, but NumPy may change how methods such as
                `normal` use them. A variable-length field stays an object array, for
                `batch_transform` to pad, unless the function gives it one shape in the whole batch.
                `pad` comes before the function; to pad its results, `map` it instead. Under
                `buckets`, a function that keeps a field's length sees the padding. One that changes
                it gets the unpadded row, and its result is padded again.
            shard: `(index, count)` gives one host's contiguous rows of each batch.
            threads: Decoding threads: one per core by default, 0 for none. It changes no batch.
            buckets: Such as `{"tokens": [32, 64, 128]}`. Each batch is of rows that first fit one
                of these lengths, padded to it. Buckets take turns in proportion to their rows. With
                several fields, give each as many lengths; a row takes the first bucket where all
                fit.
            batch_transform: `batch_transform(batch, rng)`, after `transform`, with a generator
                keyed by seed and step. It gets the whole batch on every host, so it may mix rows,
                and each host keeps its part of every result's leading axis.
            processes: Read and transform in this many worker processes instead of on threads, which
                share one core for Python code. It changes no batch. See `Stream` for how both work.
            weights: A number for each row, or the name of a field that holds them. Rows then come
                in proportion, and an epoch is `len(ds)` draws. At each epoch's end, every row is
                within two draws of its share. It takes 8 bytes a row, and a few microseconds a
                draw.
            damaged: "replace" gives the slot of a row that can't be decoded to another row of its
                dataset, and logs it. More than 1% of the rows raises, as do I/O errors.

        Example:
            >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
            >>> stream = ds.stream(3, shuffle=False)
            >>> next(stream)["x"], next(stream)["x"]
            (array([10, 11, 12]), array([13, 14, 10]))
        """
        n, seed = whole_number("Batch size", n), whole_number("seed", seed, 0)
        self._view.require_rows("stream")
        totals = None if weights is None else cumulative_weights(self, weights)
        member = Member(self._view, totals=totals)
        if buckets is None:
            order = Part(member, derive_key("stream", seed), shuffle)
            plan = Plan(self._view, order, n, seed, shuffle)
        else:
            plan = bucketed_plan([member], "batch", buckets, n, seed, shuffle)
        plan = dataclasses.replace(
            plan, transform=transform, batch_transform=batch_transform, damaged=damaged
        )
        return Stream(plan, shard, threads, processes)


def concat(datasets: Sequence[Dataset]) -> Dataset:
    """The rows of several datasets end to end. Their fields and class names must agree.

    Example:
        >>> ds = jd.from_arrays({"x": [10, 11, 12, 13, 14]})
        >>> jd.concat([ds[3:], ds[:1]]).column("x")
        array([13, 14, 10])
    """
    is_list = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    parts = list(datasets) if is_list else []
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise TypeError(f"concat needs a list of one or more Datasets, got {datasets!r:.200}.")
    check_alike({i: part._view.spec for i, part in enumerate(parts)}, "Concatenated")
    info, *others = (dataclasses.replace(part.info, split="") for part in parts)
    info = info if all(other == info for other in others) else Info()
    return Dataset._of(View.of(Concatenated([part._view for part in parts])), info)
