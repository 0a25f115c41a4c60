"""What a projection computes."""

from dataclasses import dataclass, field

from dpt._arguments import one_of, whole_number
from dpt._runtime.operators import settle_spec

RULES = ("midpoint", "cell_gauss", "joseph")


@dataclass(frozen=True)
class ProjectionSpec:
    """The rule, the types and the inputs that have derivatives.

    Args:
        samples_per_ray: The number of pieces of the midpoint rule. The other rules ignore it.
        active_pose: Whether derivatives with respect to the pose may be asked for.
        active_volume: Whether derivatives with respect to mu may be asked for.
        precision: "float32" or "float64": the storage type of depths and their cotangents.
        integration: "midpoint", "cell_gauss" or "joseph".
        numerics: "exact" for FP64 throughout; "fast" allows marching in FP32.
        signed: Let checked calls accept negative mu, as solvers need.
        active_views: Whether derivatives with respect to the views, or explicit rays, may be asked for.
    """

    samples_per_ray: int
    active_pose: bool = True
    active_volume: bool = False
    precision: str = "float32"
    integration: str = "midpoint"
    numerics: str = "exact"
    signed: bool = field(default=False, kw_only=True)
    active_views: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        settle_spec(self, samples_per_ray=whole_number("samples_per_ray", self.samples_per_ray))
        one_of("integration", self.integration, RULES)
