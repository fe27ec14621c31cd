"""Clips of videos, on the host. They decode from the keyframe before the frames that they keep.

    crop = images.random_resized_crop(112)
    train.stream(32, transform=images.chain(video.random_clip(16, stride=2), crop))

A clip that is too short repeats its last frame.
"""

from jaxdata._core.transforms.builtin import operation
from jaxdata._media.cut import FRAMES, Cut, Names

__all__ = ["center_clip", "random_clip"]


@operation
def random_clip(frames: int, stride: int = 1, *, field: Names = None) -> Cut:
    """Cut a random clip out of videos; a short one repeats its last frame. For `transform=`.

    Args:
        frames: The length of the result.
        stride: Keep one frame in so many.
        field: The fields to cut alike. By default all videos, masks and boxes, or else "video".

    Example:
        >>> rows = jd.from_arrays({"video": np.zeros((4, 30, 24, 32, 3), np.uint8)})
        >>> rows.stream(2, transform=jd.video.random_clip(8, stride=2)).at(0)["video"].shape
        (2, 8, 24, 32, 3)
    """
    return Cut(FRAMES, field, frames, stride, random=True)


@operation
def center_clip(frames: int, stride: int = 1, *, field: Names = None) -> Cut:
    """Cut the middle out of videos; a short one repeats its last frame. For `map` or `transform=`.

    The arguments are those of `random_clip`.

    Example:
        >>> jd.video.center_clip(3, stride=2)({"video": np.arange(9)})["video"].tolist()
        [2, 4, 6]
    """
    return Cut(FRAMES, field, frames, stride)
