"""From a study file to settings, and to the objects that it names."""
