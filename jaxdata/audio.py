"""Crops of sounds, on the host. They decode only the part that they keep.

    train.stream(256, transform=audio.random_crop(16000))
    test.map(audio.center_crop(16000))

A sound that is too short is followed by silence.
"""

from jaxdata._core.transforms.builtin import operation
from jaxdata._media.cut import SOUND, Cut, Names

__all__ = ["center_crop", "random_crop"]


@operation
def random_crop(samples: int, *, field: Names = None) -> Cut:
    """Cut a random stretch out of sounds, and pad short ones with zeros. For `transform=`.

    Args:
        samples: The length of the result.
        field: The fields to cut alike. By default all of the kind "audio", or else "audio".

    Example:
        >>> rows = jd.from_arrays({"audio": [np.ones(300), np.ones(50)]})
        >>> rows.stream(2, transform=jd.audio.random_crop(100)).at(0)["audio"].shape
        (2, 100)
    """
    return Cut(SOUND, field, samples, random=True)


@operation
def center_crop(samples: int, *, field: Names = None) -> Cut:
    """Cut the middle out of sounds, and pad short ones with zeros. For `map` or `transform=`.

    The arguments are those of `random_crop`.

    Example:
        >>> jd.audio.center_crop(2)({"audio": np.arange(6)})["audio"].tolist()
        [2, 3]
    """
    return Cut(SOUND, field, samples)
