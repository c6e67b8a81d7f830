"""The options of one pipeline run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import pandas as pd

from site_adapter.clinical.code_groups import CURRENT_GROUPING, Grouping
from site_adapter.config.plan import Plan
from site_adapter.features.cohort.feed_schedule import FeedBaseline
from site_adapter.features.cohort.images import ImageSettings


@dataclass(frozen=True)
class PipelineOptions:
    """What a command needs from the extract. Times are naive UTC."""

    outcomes: Literal["unread", "optional", "required"] = "unread"
    as_of: datetime | None = None
    described_until: datetime | None = None
    """For a retrospective fit: only rows that were available by then contribute descriptions of codes."""
    plan: Plan | None = None
    """The fit's frozen plan. Without one, a plan is proposed from this extract."""
    feed_baseline: FeedBaseline = field(default_factory=FeedBaseline)
    grouping: Grouping = CURRENT_GROUPING
    """The rules by which the model's codes are grouped."""
    image_settings: ImageSettings | None = None
    """Without these, only the images' headers are read."""
    reads_codes: bool = True
    """False for a model that does not use codes."""
    is_monitoring: bool = False
    """For `monitor`, which must report a failed feed instead of being stopped by it."""
    live_time: datetime | None = None
    """The time of a daily run or a request. In a daily run, feeds must be fresh, and `extract_end` is ignored."""
    patient: int | None = None
    """Read only this patient's measurements and codes. It is a value of `NodeDataset.nodes.patient`."""
    get_recorded_stays: Callable[[Sequence[str]], pd.DataFrame] | None = None
    """Returns the recorded nodes of some patient ids: `stay_id`, `patient_id`, `predicted_at` and `neighbours`."""
    is_served: bool = False
    """Whether the rows are one patient's request, whose predictions fall due by `live_time` alone."""
