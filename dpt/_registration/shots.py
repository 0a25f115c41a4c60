"""The earlier names of `Target` and its methods, for the overlay."""

from dpt._arguments import Floats
from dpt._registration.targets import Pair, Target


class Shot(Target):
    def binned(self, pitch_mm: Floats, pixel_mm: float, blur: float) -> "Shot":
        return Shot(**vars(self.downsample(pitch_mm, pixel_mm, blur)))

    def window(self, corner: Pair, shape: Pair) -> "Shot":
        return Shot(**vars(self.crop(corner, shape)))
