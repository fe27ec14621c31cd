"""`keep_best=`: which step has the best value of a metric so far."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxdata._core.dataset import Dataset
from jaxdata._core.errors import unknown
from jaxdata._train.metrics import Entry

#: What a manifest holds: the metric's `name`, `mode` and `data`, and the best `step` and `value`.
Record = dict[str, Any]


class Best:
    """Follows one metric through the history.

    Attributes:
        record: The best so far, if there is one.
    """

    def __init__(self, keep_best: Any, validation: Mapping[str, Any]) -> None:
        self.record: Record | None = None
        self._name = self._mode = self._data = None
        if isinstance(keep_best, str) and keep_best.endswith("loss"):
            keep_best = keep_best, "min"
        if keep_best is None:
            return
        is_pair = isinstance(keep_best, tuple | list) and len(keep_best) == 2
        if not is_pair or not isinstance(keep_best[0], str) or keep_best[1] not in ("min", "max"):
            raise ValueError(
                'keep_best must be a name that ends in "loss", or a name and a direction, such as '
                f'("val_accuracy", "max") or ("val_error", "min"); got {keep_best!r}.'
            )
        self._name, self._mode = keep_best
        for prefix in sorted(validation):  # the longest that fits comes last
            if keep_best[0].startswith(f"{prefix}_") and isinstance(validation[prefix], Dataset):
                self._data = validation[prefix]._view.fingerprint()

    def resume(self, manifest: Mapping[str, Any]) -> None:
        """Go on from a checkpoint's record. It stays, and keeps its step, without `keep_best`."""
        self.record = record = manifest.get("best")
        if record and self._name and (record["name"], record["mode"]) != (self._name, self._mode):
            raise ValueError(
                f"This run has kept its best checkpoint by {(record['name'], record['mode'])}. "
                "Pass that as keep_best, or start a new run with another checkpoint_dir."
            )
        if record and self._name and record["data"] != self._data:
            raise ValueError(
                f"This run's best {self._name} is of other validation data, so scores can't be "
                "compared. Pass that data, leave keep_best out, or pass another checkpoint_dir."
            )

    def offer(self, entry: Entry, validated: Collection[str]) -> bool:
        """Whether the entry is a new best. Only some entries have the `validated` names."""
        if self._name is None:
            return False
        if self._name not in entry and self._name not in validated:
            known = [name for name in {**entry, **dict.fromkeys(validated)} if name != "step"]
            raise ValueError(f"keep_best: {unknown('metric', self._name, known)}")
        value, sign = entry.get(self._name, math.nan), 1 if self._mode == "min" else -1
        if not sign * value < (sign * self.record["value"] if self.record else math.inf):
            return False
        self.record = dict(name=self._name, mode=self._mode, data=self._data)
        self.record |= {"step": entry["step"], "value": value}
        return True
