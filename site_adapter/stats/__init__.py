"""Statistical estimators and optimizers that fitting and evaluation share."""
