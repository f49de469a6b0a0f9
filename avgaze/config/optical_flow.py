"""The `optical_flow` section of `params.yaml`."""

from typing import Annotated, Literal

from pydantic import Field

from avgaze.config.base import CaseInsensitive, Settings


class FlowSettings(Settings):
    """The algorithm, resolution and clipping bound of optical flow."""

    method: Annotated[Literal["dis", "deepflow"], CaseInsensitive] = "dis"
    width: int = Field(default=320, ge=48, le=4096)
    height: int = Field(default=240, ge=48, le=4096)
    bound_px: float = Field(default=20, gt=0)
