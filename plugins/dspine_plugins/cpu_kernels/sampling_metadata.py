"""Reading one request's `SamplingMetadata` in a CPU kernel."""

from typing import Any

from dspine_plugins.sample import SamplingMetadata

from .intrinsics import floats, inline

_NUM_FIELDS = len(SamplingMetadata._fields)
_PLACES: Any = SamplingMetadata._make(range(_NUM_FIELDS))
TEMPERATURE = _PLACES.temperature
TOP_K = _PLACES.top_k
TOP_P = _PLACES.top_p
MIN_P = _PLACES.min_p
REPETITION = _PLACES.repetition_penalty
PRESENCE = _PLACES.presence_penalty
FREQUENCY = _PLACES.frequency_penalty


@inline
def settings_of(sampling_metadata: int, req_index: int) -> Any:
    """Return a request's fields, to be indexed by the constants above."""
    return floats(sampling_metadata + 4 * req_index * _NUM_FIELDS)
