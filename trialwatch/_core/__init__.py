"""The rules that all layers share. Nothing here imports the rest of trialwatch."""
