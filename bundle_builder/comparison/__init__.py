"""The `compare` command: baselines, ablations and subgroup models, evaluated on a run's time periods.

The command and the function share these defaults. This module has no imports, so that --help stays instant.
"""

MODALITIES = "modalities"
"""The name in `models` for one model on each modality, and their late fusion."""
DEFAULT_MODELS = ("graphsage", MODALITIES, "lasso", "forest", "trees")
STUDY_MODELS = ("lasso", "forest")
LANGUAGE_MODEL = "distilbert/distilbert-base-uncased"
