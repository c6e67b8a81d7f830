"""Node features: their values at the prediction time, and their encoding under the feature schema."""
