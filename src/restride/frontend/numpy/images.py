"""A PIL image among the arguments: an array with a mode and a size."""

from collections.abc import Callable
from typing import Any, NoReturn

from restride.frontend.tensor import Tensor


def is_image(value: object) -> bool:
    return any((base.__module__, base.__name__) == ("PIL.Image", "Image") for base in type(value).__mro__)


class ImageStandIn:
    """Gives its pixels to `numpy.asarray`. `give_up` ends the trace at anything else that an image can do."""

    def __init__(self, image: Any, pixels: Tensor, give_up: Callable[[str, str], BaseException]) -> None:
        self.mode, (self.height, self.width) = image.mode, pixels.shape[:2]
        self.size = self.width, self.height
        self._kind, self._pixels, self._give_up = type(image), pixels, give_up
        pixels._view.writable = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def convert(self, mode: Any = None, *others: Any, **options: Any) -> Any:
        return self if mode == self.mode and not others and not options else self._refuse("convert")

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self._kind, name) and name not in ("info", "palette"):
            raise AttributeError(f"an image has no attribute {name!r}")
        self._refuse(name)

    def __eq__(self, other: object) -> bool:
        self._refuse("__eq__")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self._refuse("copy")

    def _refuse(self, name: str) -> NoReturn:
        advice = "use restride.dialects.pillow.resize" if name == "resize" else "call it outside"
        raise self._give_up(f"Image.{name}", f"runs in Pillow, which cannot be followed; {advice}")
