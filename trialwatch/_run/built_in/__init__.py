"""The observers that every run has. `trialwatch.observers` offers them."""
