from .comparison.comparing import compare as compare
from .comparison.report import Comparison as Comparison
from .exporting.keys import keygen as keygen
from .exporting.signing import export as export
from .pooling import Pooled as Pooled
from .pooling import pool as pool
from .training.steps import train as train
