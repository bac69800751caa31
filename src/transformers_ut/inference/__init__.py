"""Opens a model, runs it on texts, and scores and calibrates it. `training` exports the public names."""
