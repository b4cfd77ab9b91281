"""The long-polling client."""

from .api import Client
from .jobs.job import RunningJob
from .link.backoff import Backoff
from .multiplexer import Multiplexer
from .topics.subscription import Subscription

__all__ = ["Backoff", "Client", "Multiplexer", "RunningJob", "Subscription"]
