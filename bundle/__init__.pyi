from .errors import AllographError as AllographError
from .errors import DataError as DataError
from .errors import TrustError as TrustError
from .errors import UsageError as UsageError
from .loading import Bundle as Bundle
from .loading import load_bundle as load_bundle
from .task import Task as Task
from .task import load_task as load_task
