"""The Optuna study that refines an allocation: its storage, trials and workers."""
