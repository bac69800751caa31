"""What we do for other software: `generate`, pipelines, Trainer, the Hub and oneDNN."""
