"""How the parts of a dataset that `pickle` can't take, or would copy, travel between processes."""

from typing import Any


class Function:
    """Unpickles as the function itself, even a lambda or one from a notebook."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __reduce__(self) -> tuple:
        import cloudpickle

        return cloudpickle.loads, (cloudpickle.dumps(self._function),)
